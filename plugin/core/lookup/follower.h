// Tails a table's update log and applies each new record. Every handle of a table has a follower
// on a thread of its own. One of them is the writer, and the others stand by to replace it.
#pragma once

#include <condition_variable>
#include <deque>
#include <mutex>
#include <optional>
#include <thread>

#include "core/tiers/host_tier.h"
#include "core/updates/follower_status.h"
#include "core/updates/table_writer.h"

namespace hotrow {

// Says in a clause why a table does not advance, and what to do about it.
const char* explain(Obstacle obstacle);

class Follower {
 public:
  // `store` is null unless the table is tiered.
  Follower(const TableConfig& config, uint64_t source, const Segment& segment, Epochs& epochs,
           StoreClient* store);
  ~Follower();

 private:
  void run();
  void try_to_become_writer();
  void stand_by();
  // Applies at most one record, and returns whether it did.
  bool step();
  Obstacle read_log();
  Obstacle open_log();
  bool is_for_our_files(const UpdateLog& log) const;
  bool holds_applied_versions(const UpdateLog& log, const std::vector<LogRecord>& records) const;
  Obstacle apply(const LogRecord& record);
  void wait_for_models(uint64_t release);
  void note_backlog();
  void report(Obstacle obstacle, const std::string& detail = "");

  const TableConfig& config_;
  const uint64_t source_;
  const uint32_t copy_;
  const TableMemory memory_;
  Epochs& epochs_;
  StoreClient* const store_;

  const TablePlace place_;
  ReleaseFile releases_;
  std::optional<TableWriter> writer_;
  std::optional<HostTier> tier_;
  std::unique_ptr<UpdateLog> log_;
  std::deque<LogRecord> pending_;
  // The role goes first at the end, so that a writer is never seen without its status.
  StatusLock status_, role_;
  bool last_step_failed_ = false;

  std::mutex mutex_;
  std::condition_variable wake_;
  std::atomic<bool> stopping_{false};
  std::thread thread_;
};

}  // namespace hotrow
