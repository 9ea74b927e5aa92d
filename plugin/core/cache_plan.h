// How a GPU cache divides its memory. Needs no GPU.
#pragma once

#include <cstdint>

#include "core/config.h"

namespace hotrow {

// Set aside for the reader shards and the admission state.
constexpr uint64_t kCacheFixedBytes = 20 << 10;

struct HOTROW_API CachePlan {
  uint64_t capacity;  // Rows.
  // If so, the GPU index holds only the cached keys and the recent misses.
  bool index_on_host;
  uint64_t buckets;      // Of the GPU index.
  uint64_t list_length;  // Of each of the admission's work lists.
  uint64_t row_bytes;

  uint64_t index_bytes() const;
  uint64_t total_bytes() const;
};

// `free_bytes` matters only to an automatic index placement with no byte budget.
HOTROW_API CachePlan plan_cache(const TableConfig& table, uint64_t rows, uint64_t free_bytes);

}  // namespace hotrow
