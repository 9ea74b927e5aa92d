// Preloaded into Triton, this stands in for an engine's cache, whose counts grow twice. If
// HOTROW_TEST_COLD names a file, there is also a busy cache whose hit rate falls once that exists.
#include <unistd.h>

#include <algorithm>
#include <cerrno>
#include <cstdlib>
#include <cstring>

#include "triton/metrics.h"

__attribute__((constructor)) static void publish_a_cache() {
  if (std::strcmp(program_invocation_short_name, "tritonserver") != 0) return;
  static const auto readings = std::make_shared<uint64_t>(0);
  for (int instance = 0; instance < 2; ++instance) {
    hotrow::triton::publish({readings, "engine", "items", 3, [] {
                               const uint64_t n = std::min<uint64_t>(++*readings, 2);
                               return std::array{50 * n, 40 * n, 30 * n, 20 * n, 10 * n};
                             }});
  }
  if (const char* cold = std::getenv("HOTROW_TEST_COLD")) {
    static const auto counts = std::make_shared<std::array<uint64_t, 5>>();
    hotrow::triton::publish({counts, "cooling", "items", 0, [cold] {
                               const uint64_t hits = access(cold, F_OK) == 0 ? 500 : 950;
                               (*counts)[0] += hits;
                               (*counts)[1] += 1000 - hits;
                               return *counts;
                             }});
  }
}
