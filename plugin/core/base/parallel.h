#pragma once

#include <sched.h>

#include <algorithm>
#include <atomic>
#include <cstdint>
#include <future>
#include <vector>

namespace hotrow {

// Beyond this many threads, memory bandwidth limits the work and not the number of cores.
constexpr uint64_t kMaxThreads = 16;

inline uint64_t usable_cores() {
  cpu_set_t allowed;
  return sched_getaffinity(0, sizeof allowed, &allowed) == 0 ? CPU_COUNT(&allowed) : 1;
}

// Runs work(task, on_caller) for each task in [0, tasks), on the calling thread and on helper
// threads. There is no thread pool, because a pool would not survive a fork. The first exception
// stops the remaining tasks and is rethrown.
template <typename Work>
void parallel_for(uint64_t tasks, Work work) {
  std::atomic<uint64_t> next{0};
  const auto drain = [&](bool on_caller) {
    try {
      for (uint64_t task = next++; task < tasks; task = next++) work(task, on_caller);
    } catch (...) {
      next = tasks;
      throw;
    }
  };
  const uint64_t threads = tasks > 1 ? std::min({tasks, usable_cores(), kMaxThreads}) : 1;
  std::vector<std::future<void>> helpers;
  for (uint64_t i = 1; i < threads; ++i) {
    helpers.push_back(std::async(std::launch::async, drain, false));
  }
  drain(true);
  for (auto& helper : helpers) helper.get();
}

}  // namespace hotrow
