#pragma once

#include "core/base/error.h"

namespace hotrow {

// Registers our plugins with each TensorRT now in the process, once each. Loading the library does
// this too, but TensorRT may have been loaded since.
HOTROW_API void register_plugins() noexcept;

}  // namespace hotrow
