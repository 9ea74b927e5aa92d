#pragma once

#include <vector>

#include "core/lookup/host_table.h"

namespace hotrow {

struct RankedRow {
  int64_t key;
  uint64_t entry;  // The number of the key's index entry, if it has one.
  uint32_t row;
};

// Chooses up to `count` distinct rows to cache. The rows of the `preferred` keys come first, in
// order. With `fill_up`, the table's leading rows make up the rest.
std::vector<RankedRow> rank_rows(const HostTable& table, const Snapshot& snapshot,
                                 const std::vector<int64_t>& preferred, uint64_t count,
                                 bool fill_up);

}  // namespace hotrow
