#pragma once

#include <atomic>
#include <memory>
#include <mutex>
#include <thread>
#include <vector>

#include "cuda/base/runtime.h"
#include "cuda/cache/cache.h"
#include "cuda/cache/warm_rows.h"
#include "cuda/kernels/admission_round.h"

namespace hotrow {

// All that changes a cache: decides when admission rounds run, and follows the host table's
// updates, on a thread and a stream of its own. Lookups never wait for it.
class Admission {
 public:
  // `warm` may be null.
  Admission(int device, const AdmissionView& view, const HostTable& table, const WarmRows* warm);
  ~Admission();

  // Starts the thread. Given a folder, keeps its hot-key list up to date: at the end,
  // and also along the way, since a server may exit without unloading its models.
  void start(std::string hot_keys_folder);
  // Returns when `keys`, which must be stored, distinct and no more than the capacity, are cached.
  void prefetch(const std::vector<int64_t>& keys);
  CacheCounters counters();
  std::vector<int64_t> hot_keys();

 private:
  // Rounds must not run into the CUDA runtime's own teardown.
  static void stop_all();
  void stop();
  void link(const WarmRows& warm);
  void run();
  void follow_table();
  void save_hot_keys() noexcept;
  Round next_round(uint64_t lookups);
  // Waits for the stream. The caller holds the mutex.
  CacheCounters read_state();

  const int device_;
  AdmissionView view_;
  const HostTable& table_;
  // The generation that the cache shows. The host keeps its rows until we let go.
  std::unique_ptr<const Snapshot> snapshot_;
  const SideStream stream_;
  std::unique_ptr<AdmissionState, cudaError_t (*)(void*)> state_{nullptr, cudaFreeHost};
  // For each slice of the index, the half-lives that had passed at its last round.
  std::vector<uint64_t> slice_ages_;
  uint64_t next_slice_ = 0;
  std::string hot_keys_folder_;
  uint64_t hits_when_saved_ = 0;

  std::mutex mutex_;  // Held for the whole of a round, a prefetch or an update.
  std::atomic<bool> stopping_{false};
  std::thread thread_;
};

}  // namespace hotrow
