// Keeps a table up with its log. Every handle of a table has a follower, on a thread of its own;
// one of them writes, and the others stand by to take over.
#pragma once

#include <condition_variable>
#include <deque>
#include <mutex>
#include <thread>

#include "core/tiers/host_tier.h"
#include "core/updates/follower_status.h"
#include "core/updates/table_writer.h"

namespace hotrow {

class Follower {
 public:
  // `store` is null unless the table is tiered.
  Follower(const TableConfig& config, uint64_t source, TableMemory memory, Epochs& epochs,
           StoreClient* store);
  ~Follower();

 private:
  void run();
  void take_over();
  // Returns whether there was anything to do.
  bool follow();
  void read_log();
  void adopt_log();
  Obstacle apply(const LogRecord& record);
  void report(Obstacle obstacle, const std::string& message = "");

  const TableConfig& config_;
  const uint64_t source_;
  const TableMemory memory_;
  Epochs& epochs_;
  StoreClient* const store_;

  std::optional<TableWriter> writer_;
  std::optional<HostTier> tier_;
  std::unique_ptr<UpdateLog> log_;
  std::deque<LogRecord> pending_;
  StatusPost status_;
  bool has_failed_ = false;
  Obstacle obstacle_ = Obstacle::kNone;

  std::mutex mutex_;
  std::condition_variable wake_;
  std::atomic<bool> stopping_{false};
  std::thread thread_;
};

}  // namespace hotrow
