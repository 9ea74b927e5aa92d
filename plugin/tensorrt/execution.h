#pragma once

#include <memory>
#include <vector>

#include "tensorrt/engine_releases.h"
#include "tensorrt/plugin_data.h"

namespace hotrow {

// What one node needs in order to run. Each step is idempotent and first does the earlier ones, so
// run() allocates nothing once TensorRT has called the others.
class Execution {
 public:
  void open_tables(const PluginData& data);
  // Opens the caches on the current GPU.
  void open_caches(const PluginData& data);
  void prepare(const PluginData& data, const trt::PluginTensorDesc* in);
  void run(const PluginData& data, const trt::PluginTensorDesc* in,
           const trt::PluginTensorDesc* out, const void* const* inputs, void* const* outputs,
           CUstream_st* stream);

  // Returns a copy that shares the host tables and nothing that belongs to a GPU.
  Execution detached() const;

 private:
  struct Table {
    TableConfig config;
    std::shared_ptr<HostTable> host;
  };
  struct OnGpu;

  void find_tables(const PluginData& data);

  std::vector<Table> tables_;                 // One for each lookup.
  std::shared_ptr<EngineReleases> releases_;  // Only in Triton.
  std::shared_ptr<OnGpu> gpu_;
};

}  // namespace hotrow
