// How a GPU cache divides its memory. Needs no GPU.
#pragma once

#include <cstdint>

#include "core/table/table_shape.h"

namespace hotrow {

// Set aside for the reader shards, the gates and the admission state.
constexpr uint64_t kCacheFixedBytes = 40 << 10;

// One process's cache on one GPU.
struct HOTROW_API CachePlan {
  uint64_t capacity;  // Rows.
  // If so, the GPU index holds only the cached keys and the recent misses.
  bool index_on_host;
  uint64_t buckets, annex_buckets;  // Of the GPU index.
  uint64_t list_length;             // Of each of the admission's work lists.
  uint64_t staging_rows;            // For the new values of cached rows during an update.
  uint64_t changes;                 // The most entries that an update can mark.
  uint64_t row_bytes;
  // Each place's part of a partitioned table's warm rows. A GPU's processes share it, so it is not
  // in total_bytes.
  uint64_t warm_rows = 0;

  uint64_t index_bytes() const;
  uint64_t total_bytes() const;
  uint64_t warm_bytes() const { return warm_rows * row_bytes; }
};

// `free_bytes` matters only to an automatic index placement with no byte budget.
HOTROW_API CachePlan plan_cache(const TableConfig& table, const TableShape& shape,
                                uint64_t free_bytes);

}  // namespace hotrow
