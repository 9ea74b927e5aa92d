// What this process has asked of a table in host memory. GPU caches keep counters of their own.
#pragma once

#include <chrono>

#include "core/base/histogram.h"

namespace hotrow {

// It is written often, so it shares no cache line with what lookups read.
struct alignas(64) LookupCounters {
  // Lookups on the CPU: their keys, and those of them that got the default row.
  std::atomic<uint64_t> keys{0}, absent{0};
  // Reads from a tiered table's store: the keys answered, the reads that failed, and all times.
  std::atomic<uint64_t> store_keys{0}, store_errors{0};
  Histogram store_seconds{latency_bounds()};

  // Called once for many keys, so that threads seldom meet on the counters' cache line.
  void count_lookup(uint64_t key_count, uint64_t absent_count) {
    keys.fetch_add(key_count, std::memory_order_relaxed);
    if (absent_count > 0) absent.fetch_add(absent_count, std::memory_order_relaxed);
  }

  // Returns what `read` returns. A read of no keys never reaches the store, and is not counted.
  template <typename Read>
  auto count_store_read(uint64_t key_count, Read read) {
    if (key_count == 0) return read();
    const auto start = std::chrono::steady_clock::now();
    const auto observe_time = [&] {
      const std::chrono::duration<double> elapsed = std::chrono::steady_clock::now() - start;
      store_seconds.observe(elapsed.count());
    };
    try {
      auto answer = read();
      observe_time();
      store_keys.fetch_add(key_count, std::memory_order_relaxed);
      return answer;
    } catch (...) {
      observe_time();
      store_errors.fetch_add(1, std::memory_order_relaxed);
      throw;
    }
  }
};

}  // namespace hotrow
