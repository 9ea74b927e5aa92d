// Copies between pinned host memory and the GPU.
#pragma once

#include <vector>

#include "cuda/base/device.h"

namespace hotrow::executor {

struct Copy {
  void* to;
  const void* from;
  size_t bytes;
};

// Small copies share one kernel. In a CUDA graph, a kernel follows another kernel much sooner than
// it follows the copy engine, and for a small batch that delay is most of the copy's cost.
void copy_async(const std::vector<Copy>& copies, Stream stream);

}  // namespace hotrow::executor
