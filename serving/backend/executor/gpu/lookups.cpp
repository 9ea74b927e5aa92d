#include "backend/executor/gpu/lookups.h"

#include <algorithm>

#include "cuda/base/runtime.h"
#include "cuda/lookup/lookup.h"

namespace hotrow::executor {

GpuTables::GpuTables(const Tables& tables, int device, const std::vector<InteractionSpec>& specs)
    : tables(tables), device(device), interaction_specs(specs) {
  for (const Table& table : tables) caches.push_back(Cache::open(table.config, table.host, device));
  for (const InteractionSpec& spec : specs) {
    interactions.push_back(
        std::make_unique<Interaction>(caches.at(spec.table), spec.keys_per_sample, spec.columns));
  }
}

bool GpuTables::has_tiers() const {
  return std::any_of(caches.begin(), caches.end(), [](auto& cache) { return cache->is_tiered(); });
}

void wait_for(Stream stream, const GpuTables& gpu) {
  const DeviceScope scope(gpu.device);
  if (const cudaError_t status = cudaStreamSynchronize(stream); status != cudaSuccess) {
    record_gpu_fault(concat("GPU ", gpu.device, " failed: ", cudaGetErrorString(status)));
  }
  check_no_gpu_fault();
  for (const Table& table : gpu.tables) table.host->check_not_stale();
}

void GpuLookups::look_up(int64_t node, const Tensors& inputs, const Tensors& outputs) {
  std::vector<LookupRequest> requests;
  for (const LookupCall& call : calls_of(nodes_.at(node), gpu_.tables, inputs, outputs)) {
    LookupRequest request{gpu_.caches[call.spec.table].get(),
                          call.keys.data,
                          call.keys.type == DataType::kInt64,
                          call.key_count,
                          call.output.data,
                          call.output.type == DataType::kFloat16,
                          call.pooling};
    request.key_stride = call.keys.stride;
    request.out_stride = call.output.row_stride;
    request.fp8_scale = call.output.fp8_scale;
    request.negative_offset = call.spec.negative_offset;
    if (live_rows_ && call.spec.is_by_row) {
      request.live_samples = live_rows_;
      request.keys_per_sample = call.key_count / padded_rows_;
    }
    requests.push_back(request);
  }
  misses_.reserve(requests.data(), requests.size());
  lookup_async(requests.data(), requests.size(), stream_, &misses_);
}

void GpuLookups::interact(int64_t node, const Tensor& keys, const Tensor& dense,
                          const Tensor& output) {
  const InteractionSpec& spec = gpu_.interaction_specs.at(node);
  const int64_t samples = output.shape.at(0), width = gpu_.tables[spec.table].config.format.width;
  if (keys.shape != Shape{samples, spec.keys_per_sample} || dense.shape != Shape{samples, width}) {
    fail("an interaction has keys of shape ", describe(keys.shape), " and dense values of shape ",
         describe(dense.shape), ", which do not match");
  }
  const int32_t* live_rows = spec.is_by_row && samples == padded_rows_ ? live_rows_ : nullptr;
  gpu_.interactions[node]->run_async(
      {keys.data, keys.type == DataType::kInt64, dense.data, output.data,
       dense.type == DataType::kFloat16, samples, live_rows},
      stream_);
}

}  // namespace hotrow::executor
