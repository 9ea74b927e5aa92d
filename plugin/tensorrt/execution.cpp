#include "tensorrt/execution.h"

#include <functional>
#include <numeric>

#include "triton/series.h"

#ifdef HOTROW_WITH_CUDA
#include "cuda/lookup/interaction.h"
#include "cuda/lookup/miss_buffer.h"
#include "triton/metrics.h"
#endif

namespace hotrow {
void Execution::open_tables(const PluginData& data) {
  if (tables_.empty()) find_tables(data);
  if (releases_) releases_->fence_this_instance();
}

void Execution::find_tables(const PluginData& data) {
  const std::string path = locate_config(data.bundle_id, data.ps_config_file);
  std::vector<Table> tables;
  for (size_t i = 0; i < data.lookups(); ++i) {
    const TableConfig config = find_table(path, data.model_name, data.table_id[i]);
    if (config.format.width != static_cast<uint32_t>(data.emb_vec_size[i])) {
      fail(path, ": found width ", config.format.width, " for table ", data.table_id[i],
           ", expected the node's emb_vec_size of ", data.emb_vec_size[i]);
    }
    tables.push_back({config, HostTable::open(config)});
  }
  if (!data.bundle_id.empty() && triton::has_metrics()) {
    releases_ = EngineReleases::follow(tables.front().config);
  }
  tables_ = std::move(tables);
}

Execution Execution::detached() const {
  Execution copy;
  copy.tables_ = tables_;
  copy.releases_ = releases_;
  return copy;
}

#ifdef HOTROW_WITH_CUDA

namespace {

int64_t volume(const trt::Dims& dims) {
  return std::accumulate(dims.d, dims.d + dims.nbDims, int64_t{1}, std::multiplies());
}

}  // namespace

struct Execution::OnGpu {
  std::vector<std::shared_ptr<Cache>> caches;
  std::vector<LookupRequest> requests;  // Filled in by each run, which must not allocate.
  MissBuffer misses;
  std::unique_ptr<Interaction> interaction;
  int64_t keys_per_sample = 0;
};

void Execution::open_caches(const PluginData& data) {
  if (gpu_) return;
  open_tables(data);
  auto gpu = std::make_shared<OnGpu>();
  for (const Table& table : tables_) {
    gpu->caches.push_back(Cache::open(table.config, table.host, current_device()));
    triton::publish(table.config, table.host);
    triton::publish(table.config, gpu->caches.back());
  }
  gpu->requests.resize(tables_.size());
  gpu_ = std::move(gpu);
}

void Execution::prepare(const PluginData& data, const trt::PluginTensorDesc* in) {
  open_caches(data);
  for (const PluginData::Inputs& at : data.inputs) {
    if (at.weights == PluginData::kAbsent) continue;
    const int64_t weights = volume(in[at.weights].dims), keys = volume(in[at.keys].dims);
    if (weights != keys) fail("found ", weights, " weights, expected ", keys, ", one for each key");
  }
  if (data.kind != NodeKind::kInteraction) {
    for (size_t i = 0; i < data.lookups(); ++i) {
      LookupRequest& request = gpu_->requests[i];
      request.cache = gpu_->caches[i].get();
      request.count = volume(in[data.inputs[i].keys].dims);
      request.pooling.combiner = static_cast<Combiner>(data.combiner[i]);
    }
    return gpu_->misses.reserve(gpu_->requests.data(), gpu_->requests.size());
  }
  const trt::Dims &keys = in[0].dims, &dense = in[1].dims;
  if (keys.nbDims != 2 || dense.nbDims != 2 || dense.d[0] != keys.d[0] ||
      dense.d[1] != data.emb_vec_size[0]) {
    fail("found dense input [", dense.d[0], ", ", dense.d[1], "], expected [", keys.d[0], ", ",
         data.emb_vec_size[0], "], with keys of rank 2");
  }
  if (!gpu_->interaction) {
    gpu_->interaction = std::make_unique<Interaction>(gpu_->caches[0], keys.d[1], data.columns);
    gpu_->keys_per_sample = keys.d[1];
  }
  if (keys.d[1] != gpu_->keys_per_sample) {
    fail("found ", keys.d[1], " keys a sample, expected ", gpu_->keys_per_sample);
  }
}

void Execution::run(const PluginData& data, const trt::PluginTensorDesc* in,
                    const trt::PluginTensorDesc* out, const void* const* inputs,
                    void* const* outputs, CUstream_st* stream) {
  prepare(data, in);
  const bool out_is_fp16 = out[0].type == trt::DataType::kHALF;
  if (gpu_->interaction) {
    const bool keys_are_int64 = in[0].type == trt::DataType::kINT64;
    return gpu_->interaction->run_async(
        {inputs[0], keys_are_int64, inputs[1], outputs[0], out_is_fp16, in[0].dims.d[0]}, stream);
  }
  const auto input_at = [&](int32_t at) {
    return at == PluginData::kAbsent ? nullptr : inputs[at];
  };
  for (size_t i = 0; i < data.lookups(); ++i) {
    const PluginData::Inputs& at = data.inputs[i];
    LookupRequest& request = gpu_->requests[i];
    request.keys = inputs[at.keys];
    request.keys_are_int64 = in[at.keys].type == trt::DataType::kINT64;
    request.negative_offset = data.negative_offset[i];
    request.out = outputs[i];
    request.out_is_fp16 = out_is_fp16;
    request.pooling.bags = volume(out[i].dims) / data.emb_vec_size[i];
    request.pooling.offsets = static_cast<const int64_t*>(input_at(at.offsets));
    request.pooling.weights = static_cast<const float*>(input_at(at.weights));
  }
  lookup_async(gpu_->requests.data(), gpu_->requests.size(), stream, &gpu_->misses);
}

#else

void Execution::open_caches(const PluginData& data) {
  open_tables(data);
  fail("this libhps_plugin.so was built without CUDA; reinstall hotrow with nvcc on the PATH");
}

void Execution::prepare(const PluginData& data, const trt::PluginTensorDesc*) { open_caches(data); }

void Execution::run(const PluginData& data, const trt::PluginTensorDesc*,
                    const trt::PluginTensorDesc*, const void* const*, void* const*, CUstream_st*) {
  open_caches(data);
}

#endif

}  // namespace hotrow
