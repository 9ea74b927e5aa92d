#pragma once

#include <cstdint>
#include <optional>
#include <string>

#include "core/base/error.h"

namespace hotrow {

// The most host memory that this process could still take, within the machine's memory and the
// limit of each control group that it is in. Empty if /proc does not say. It errs high, so that
// nothing that would fit is refused. /proc and /sys are read under `root`.
HOTROW_API std::optional<uint64_t> available_memory(const std::string& root = "/");

}  // namespace hotrow
