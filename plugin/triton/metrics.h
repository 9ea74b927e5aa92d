// Puts cache counters on Triton's metrics port, for caches inside the server's own process.
// serving/triton/stub/metrics.py publishes the same series from the Python backend.
#pragma once

#include <array>
#include <cstdint>
#include <functional>
#include <memory>
#include <string>

#include "core/base/error.h"

namespace hotrow {

class Cache;

namespace triton {

struct CounterSource {
  // Read once a second while this lives. Sources with one owner count once.
  std::weak_ptr<void> owner;
  std::string model, table;
  int gpu;
  // Hits, misses, absent keys, admissions and evictions so far.
  std::function<std::array<uint64_t, 5>()> read;
};

// Outside Triton, these do nothing.
HOTROW_API void publish(CounterSource source);
HOTROW_API void publish(const std::string& model, const std::string& table,
                        const std::shared_ptr<Cache>& cache);

}  // namespace triton
}  // namespace hotrow
