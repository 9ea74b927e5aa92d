#pragma once

#include "core/base/json_field.h"
#include "core/config/config.h"

namespace hotrow {

// Reads volatile_db, persistent_db and update_source. The keys that only `hotrow store` uses are
// left for it to check.
void read_stores(const Field& root, StoreSettings& store, TierSettings& tier);

}  // namespace hotrow
