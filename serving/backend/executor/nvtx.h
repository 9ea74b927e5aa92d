// Names a stage of a request on the timeline of NVIDIA's profilers, for as long as it exists.
#pragma once

#ifdef HOTROW_WITH_CUDA
#include <nvtx3/nvToolsExt.h>
#endif

namespace hotrow::executor {

class NvtxRange {
 public:
#ifdef HOTROW_WITH_CUDA
  explicit NvtxRange(const char* name) { nvtxRangePushA(name); }
  ~NvtxRange() { nvtxRangePop(); }
#else
  explicit NvtxRange(const char*) {}
#endif
  NvtxRange(const NvtxRange&) = delete;
  NvtxRange& operator=(const NvtxRange&) = delete;
};

}  // namespace hotrow::executor
