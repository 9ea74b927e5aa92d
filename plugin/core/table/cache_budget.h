// Dividing a model's GPU cache budget among its tables.
#pragma once

#include <cstdint>
#include <vector>

#include "core/config/config.h"

namespace hotrow {

// Returns the share of this table's rows to cache.
//
// The budget is the memory that caching `gpucacheper` of each table would take. A table's share is
// in proportion to its reads per byte, up to the whole table, so one that is small or often read is
// cached whole. Tables with a byte budget of their own, tiered ones and those without files stay
// out of this, and keep `gpucacheper`.
//
// `model_rows` has the row count of each of the model's tables. If it is empty, their files say.
HOTROW_API double cached_share(const TableConfig& table, std::vector<uint64_t> model_rows = {});

}  // namespace hotrow
