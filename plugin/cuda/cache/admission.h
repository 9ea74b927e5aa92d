#pragma once

#include <atomic>
#include <memory>
#include <mutex>
#include <thread>
#include <vector>

#include "core/config/hot_keys.h"
#include "cuda/base/runtime.h"
#include "cuda/cache/cache.h"
#include "cuda/cache/warm_rows.h"
#include "cuda/kernels/admission_round.h"

namespace hotrow {

// The cache's only writer. On a thread and a stream of its own, it schedules admission rounds and
// applies the host table's updates. Lookups never wait for it. admission_round.h has the policy.
class Admission {
 public:
  // `warm` may be null.
  Admission(int device, const AdmissionView& view, const HostTable& table, const WarmRows* warm);
  ~Admission();

  // Starts the thread. If it is given a folder, it saves the hot keys there periodically as well
  // as at the end, because a server may exit without unloading its models.
  void start(std::string hot_keys_folder);
  // Returns when `keys` are cached. They must be in the table, be distinct, and fit in the cache.
  void prefetch(const std::vector<int64_t>& keys);
  CacheCounters counters();
  std::vector<int64_t> hot_keys();
  uint64_t version() const { return version_; }

 private:
  // Runs at exit, so that no round overlaps the CUDA runtime's own teardown.
  static void stop_all();
  void stop();
  void link(const WarmRows& warm);
  void run();
  void give_up(const std::string& cause);
  void follow_table();
  void save_hot_keys() noexcept;
  Round next_round(uint64_t lookups);
  // Waits for the stream. The caller holds the mutex.
  CacheCounters read_state();

  const int device_;
  AdmissionView view_;
  const HostTable& table_;
  // The generation that the cache serves. The host keeps its rows until we release it.
  std::unique_ptr<const Snapshot> snapshot_;
  std::unique_ptr<const HostTable::CacheMark> mark_;  // It is set from `start` on.
  std::atomic<uint64_t> version_{0};                  // The log version of that generation.
  const SideStream stream_;
  std::unique_ptr<AdmissionState, cudaError_t (*)(void*)> state_{nullptr, cudaFreeHost};
  // For each slice of the index, the half-lives that had passed at its last round.
  std::vector<uint64_t> slice_ages_;
  uint64_t next_slice_ = 0;
  std::optional<HotKeysSaver> hot_keys_saver_;
  uint64_t hits_when_saved_ = 0;

  std::mutex mutex_;  // Held for the whole of a round, a prefetch or an update.
  std::atomic<bool> stopping_{false};
  std::thread thread_;
};

}  // namespace hotrow
