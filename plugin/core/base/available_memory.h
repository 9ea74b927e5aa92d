#pragma once

#include <cstdint>
#include <optional>
#include <string>

#include "core/base/error.h"

namespace hotrow {

// Estimates how much host memory this process can still allocate, given the machine's memory and
// its cgroup limits. Swap does not count, because a table is pinned. The estimate errs high, so
// that nothing that would fit is refused. It is empty if /proc does not say. /proc and /sys are
// read under `root`.
HOTROW_API std::optional<uint64_t> available_memory(const std::string& root = "/");

}  // namespace hotrow
