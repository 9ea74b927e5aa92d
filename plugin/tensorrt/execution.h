#pragma once

#include <memory>

#include "core/host_table.h"
#include "tensorrt/plugin_data.h"

namespace hotrow {

class Cache;
class Interaction;

// What one node needs in order to run. Each step does the earlier ones if they are still to do,
// and nothing if it has been done, so run() is free of them once TensorRT has called the others.
class Execution {
 public:
  void open_table(const PluginData& data);
  // On the current GPU.
  void open_cache(const PluginData& data);
  void prepare(const PluginData& data, const trt::PluginTensorDesc* in);
  void run(const PluginData& data, const trt::PluginTensorDesc* in,
           const trt::PluginTensorDesc* out, const void* const* inputs, void* const* outputs,
           CUstream_st* stream);

  // A copy that shares the host table and nothing that belongs to a GPU.
  Execution detached() const;

 private:
  TableConfig config_;
  std::shared_ptr<HostTable> table_;
  std::shared_ptr<Cache> cache_;
  std::shared_ptr<Interaction> interaction_;
  int64_t keys_per_sample_ = 0;
};

}  // namespace hotrow
