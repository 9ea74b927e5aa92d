#include "tensorrt/execution.h"

#ifdef HOTROW_WITH_CUDA
#include "cuda/interaction.h"
#include "cuda/lookup.h"
#endif

namespace hotrow {

void Execution::open_table(const PluginData& data) {
  if (table_) return;
  const std::string path = locate_config(data.bundle_id, data.ps_config_file);
  config_ = find_table(path, data.model_name, data.table_id);
  if (config_.format.width != static_cast<uint32_t>(data.emb_vec_size)) {
    fail(path, ": found width ", config_.format.width, " for table ", data.table_id,
         ", expected the node's emb_vec_size of ", data.emb_vec_size);
  }
  table_ = HostTable::open(config_);
}

Execution Execution::detached() const {
  Execution copy;
  copy.config_ = config_;
  copy.table_ = table_;
  return copy;
}

#ifdef HOTROW_WITH_CUDA

void Execution::open_cache(const PluginData& data) {
  open_table(data);
  if (!cache_) cache_ = Cache::open(config_, table_, current_device());
}

void Execution::prepare(const PluginData& data, const trt::PluginTensorDesc* in) {
  open_cache(data);
  if (data.kind != NodeKind::kInteraction) return;
  const trt::Dims &keys = in[0].dims, &dense = in[1].dims;
  if (keys.nbDims != 2 || dense.nbDims != 2 || dense.d[0] != keys.d[0] ||
      dense.d[1] != data.emb_vec_size) {
    fail("found dense input [", dense.d[0], ", ", dense.d[1], "], expected [", keys.d[0], ", ",
         data.emb_vec_size, "] beside keys of rank 2");
  }
  if (!interaction_) {
    keys_per_sample_ = keys.d[1];
    interaction_ = std::make_shared<Interaction>(cache_, keys_per_sample_, data.columns);
  }
  if (keys.d[1] != keys_per_sample_) {
    fail("found ", keys.d[1], " keys a sample, expected ", keys_per_sample_);
  }
}

void Execution::run(const PluginData& data, const trt::PluginTensorDesc* in,
                    const trt::PluginTensorDesc* out, const void* const* inputs,
                    void* const* outputs, CUstream_st* stream) {
  prepare(data, in);
  const bool keys_are_int64 = in[0].type == trt::DataType::kINT64;
  const bool out_is_fp16 = out[0].type == trt::DataType::kHALF;
  if (interaction_) {
    return interaction_->run_async(
        {inputs[0], keys_are_int64, inputs[1], outputs[0], out_is_fp16, in[0].dims.d[0]}, stream);
  }
  int64_t count = 1;
  for (int32_t axis = 0; axis < in[0].dims.nbDims; ++axis) count *= in[0].dims.d[axis];
  const LookupRequest request{cache_.get(), inputs[0], keys_are_int64, count, outputs[0],
                              out_is_fp16,  {}};
  lookup_async(&request, 1, stream);
}

#else

void Execution::open_cache(const PluginData&) {
  fail("this libhps_plugin.so was built without CUDA; reinstall hotrow with nvcc on the PATH");
}

void Execution::prepare(const PluginData& data, const trt::PluginTensorDesc*) { open_cache(data); }

void Execution::run(const PluginData& data, const trt::PluginTensorDesc*,
                    const trt::PluginTensorDesc*, const void* const*, void* const*, CUstream_st*) {
  open_cache(data);
}

#endif

}  // namespace hotrow
