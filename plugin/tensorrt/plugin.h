#pragma once

#include <array>

#include "tensorrt/abi.h"

namespace hotrow {

// The creators of HPS_TRT, HPS_DOT_TRT and version 2 of HPS_TRT. They live as long as the process.
using Creators = std::array<trt::IPluginCreatorInterface*, 3>;
Creators make_creators(const char* plugin_namespace);

}  // namespace hotrow
