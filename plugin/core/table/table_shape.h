// The layout of a table's shared segment:
//
//   header | index and overflow area | changes | tier state | rows and spare rows
#pragma once

#include <algorithm>

#include "core/config/config.h"
#include "core/table/index.h"

namespace hotrow {

struct HOTROW_API TableShape {
  uint64_t table_rows;  // The rows in the whole table, as far as they are known.
  uint64_t rows;        // The rows in host memory, which are fewer if the table is tiered.
  // These take new keys, and the new values of rows that readers may still be using.
  uint64_t spare_rows;
  uint64_t row_bytes;
  bool is_tiered;
  bool is_direct = false;  // See direct.h.

  uint64_t direct_rows() const { return is_direct ? rows : 0; }
  uint64_t row_room() const { return rows + spare_rows; }
  uint64_t max_changes() const { return std::min<uint64_t>(spare_rows, kMaxChanges); }
  uint64_t buckets() const { return buckets_for(is_direct ? 0 : rows); }
  // A tiered table gets all its keys through updates, so more of them overflow. A direct table has
  // all its entries here, and room to spare keeps its probes few.
  uint64_t overflow_buckets() const {
    return buckets_for(spare_rows + (is_tiered ? rows / 2 : is_direct ? spare_rows : 0));
  }
  uint64_t entries() const { return (buckets() + overflow_buckets()) * kBucketEntries; }
  uint64_t index_bytes() const { return entries() * sizeof(IndexEntry); }
  uint64_t miss_slots() const;

  uint64_t changes_offset() const;
  uint64_t misses_offset() const;
  uint64_t uses_offset() const;
  uint64_t rows_offset() const;
  uint64_t bytes() const;
};

// `table_rows` is zero for a tiered table that has no files. `keys_count_up` says that the keys are
// 0, 1, 2 and so on.
HOTROW_API TableShape shape_table(const TableConfig& config, uint64_t table_rows,
                                  bool keys_count_up = false);

// Whether the settings leave a table free to do without an index.
bool allows_direct_addressing(const TableConfig& config);

// Finds by bisection the largest number up to `most` that `fits`, or zero if none does.
template <typename Fits>
uint64_t largest_that(uint64_t most, Fits fits) {
  uint64_t fitting = 0, too_many = most + 1;
  while (too_many - fitting > 1) {
    const uint64_t middle = (fitting + too_many) / 2;
    if (fits(middle)) {
      fitting = middle;
    } else {
      too_many = middle;
    }
  }
  return fitting;
}

}  // namespace hotrow
