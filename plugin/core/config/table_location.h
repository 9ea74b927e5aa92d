#pragma once

#include "core/base/json_field.h"
#include "core/config/config.h"

namespace hotrow {

// Sets the table's folder, and its URL if it has one, from an item of `sparse_files`.
// hps_config/locations.py follows the same rules.
void locate_files(const Field& entry, TableConfig& table);

}  // namespace hotrow
