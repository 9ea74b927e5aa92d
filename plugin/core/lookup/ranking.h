#pragma once

#include <vector>

#include "core/lookup/host_table.h"

namespace hotrow {

struct RankedRow {
  int64_t key;
  uint64_t entry;  // Its number in the index.
  uint32_t row;
};

// Up to `count` distinct stored rows: those of the `preferred` keys, in order, and then, to
// `fill_up`, the table's leading rows.
std::vector<RankedRow> rank_rows(const HostTable& table, const Snapshot& snapshot,
                                 const std::vector<int64_t>& preferred, uint64_t count,
                                 bool fill_up);

}  // namespace hotrow
