// How a table's shared segment divides its memory:
//
//   header | index and annex | changes | tier state | rows and spare rows
#pragma once

#include <algorithm>

#include "core/config/config.h"
#include "core/table/index.h"

namespace hotrow {

struct HOTROW_API TableShape {
  uint64_t table_rows;  // In the whole table, as far as is known.
  uint64_t rows;        // In host memory: the same, unless the table is tiered.
  // Room for new keys, and for the new copies of rows that readers are still using.
  uint64_t spare_rows;
  uint64_t row_bytes;
  bool is_tiered;

  uint64_t row_room() const { return rows + spare_rows; }
  uint64_t max_changes() const { return std::min<uint64_t>(spare_rows, kMaxChanges); }
  uint64_t buckets() const { return buckets_for(rows); }
  // A tier's keys all arrive one by one, so more of them find their first places taken.
  uint64_t annex_buckets() const { return buckets_for(spare_rows + (is_tiered ? rows / 2 : 0)); }
  uint64_t entries() const { return (buckets() + annex_buckets()) * kBucketEntries; }
  uint64_t index_bytes() const { return entries() * sizeof(IndexEntry); }
  uint64_t miss_slots() const;

  uint64_t changes_offset() const;
  uint64_t misses_offset() const;
  uint64_t uses_offset() const;
  uint64_t rows_offset() const;
  uint64_t bytes() const;
};

// `table_rows` is zero for a tiered table that has no files.
HOTROW_API TableShape shape_table(const TableConfig& config, uint64_t table_rows);

// The largest number up to `most` that `fits`, or zero.
template <typename Fits>
uint64_t largest_that(uint64_t most, Fits fits) {
  uint64_t fitting = 0, too_many = most + 1;
  while (too_many - fitting > 1) {
    const uint64_t middle = (fitting + too_many) / 2;
    (fits(middle) ? fitting : too_many) = middle;
  }
  return fitting;
}

}  // namespace hotrow
