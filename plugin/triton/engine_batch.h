// How the TensorRT plugin lets the gate run each batch of an engine in a ReadTransaction. They are
// two libraries, and the plugin may be loaded without the gate.
#pragma once

#include <cstdint>
#include <functional>
#include <memory>
#include <optional>

#include "core/base/error.h"

namespace hotrow::triton {

// These are ReadTransaction's `finish` and `begin`, and have its rules about threads.
using FinishBatch = std::function<std::optional<uint64_t>()>;
using BeginBatch = std::function<FinishBatch()>;

// The gate defines this. It concerns the model instance that the calling thread is initialising.
extern "C" HOTROW_API void hotrow_fence_instance(const std::weak_ptr<const BeginBatch>& begin);

}  // namespace hotrow::triton
