#pragma once

#include <array>

#include "tensorrt/abi.h"

namespace hotrow {

// The creators of HPS_TRT and HPS_DOT_TRT. They live as long as the process.
const std::array<trt::IPluginCreatorInterface*, 2>& plugin_creators();

}  // namespace hotrow
