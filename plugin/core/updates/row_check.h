#pragma once

#include "core/config/config.h"

namespace hotrow {

// Fails if one of these rows would give wrong scores, or could not be loaded. Each is checked as a
// lookup would return it, after rounding to the table's storage format.
HOTROW_API void check_rows(const TableConfig& config, const int64_t* keys, const float* rows,
                           uint64_t count);

}  // namespace hotrow
