// How a GPU cache divides its memory. Planning needs no GPU.
#pragma once

#include <cstdint>

#include "core/table/table_shape.h"

namespace hotrow {

// Reserved for the reader counters, the launch gates and the admission state.
constexpr uint64_t kCacheFixedBytes = 40 << 10;

// One process's cache on one GPU.
struct HOTROW_API CachePlan {
  uint64_t capacity;  // The number of cached rows.
  // If the full index stays on the host, the GPU's holds only cached keys and recent misses.
  bool index_on_host;
  uint64_t buckets, overflow_buckets;  // The size of the GPU index.
  uint64_t list_length;                // The length of each of admission's work lists.
  uint64_t staging_rows;               // These hold cached rows' new values during an update.
  uint64_t changes;                    // The most entries that an update can mark.
  uint64_t row_bytes;
  // The rows in each GPU's partition of a partitioned table. The processes on a GPU share these, so
  // they do not count towards total_bytes.
  uint64_t warm_rows = 0;
  // For a direct table that is cached whole: slot k is the home of key k, and nothing is admitted.
  bool holds_every_home = false;

  uint64_t managed_slots() const { return holds_every_home ? 0 : capacity; }
  uint64_t index_bytes() const;
  uint64_t total_bytes() const;
  uint64_t warm_bytes() const { return warm_rows * row_bytes; }
};

// `free_bytes` matters only to an automatic index placement with no byte budget.
HOTROW_API CachePlan plan_cache(const TableConfig& table, const TableShape& shape,
                                uint64_t free_bytes);

}  // namespace hotrow
