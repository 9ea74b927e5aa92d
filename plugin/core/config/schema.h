#pragma once

#include "core/base/json_field.h"

namespace hotrow {

// Validates an HPS configuration against hps_config/hps.schema.json, and returns it in normal form:
// aliases are resolved, quoted numbers and booleans are converted, unknown keys are dropped, and
// every absent key has its default, which may be null. `path` is for error messages.
Json normalize_config(const Json& config, const std::string& path);

}  // namespace hotrow
