#include "cuda/base/runtime.h"
#include "cuda/lookup/plain_gather.h"

namespace hotrow {
namespace {

constexpr int kWarpsPerBlock = 4, kRowsPerWarp = 8;

__global__ void plain_gather(const float4* gpu_rows, int64_t gpu_row_count, const float4* host_rows,
                             uint32_t chunks, const int64_t* __restrict__ positions, int64_t count,
                             float4* __restrict__ out) {
  const int64_t first = (int64_t{blockIdx.x} * kWarpsPerBlock + threadIdx.x / 32) * kRowsPerWarp;
  const float4* rows[kRowsPerWarp];
#pragma unroll
  for (int i = 0; i < kRowsPerWarp; ++i) {
    const int64_t position = positions[min(first + i, count - 1)];
    rows[i] = position < gpu_row_count ? gpu_rows + position * chunks
                                       : host_rows + (position - gpu_row_count) * chunks;
  }
  for (uint32_t chunk = threadIdx.x % 32; chunk < chunks; chunk += 32) {
    float4 loaded[kRowsPerWarp];
#pragma unroll
    for (int i = 0; i < kRowsPerWarp; ++i) loaded[i] = __ldg(rows[i] + chunk);
#pragma unroll
    for (int i = 0; i < kRowsPerWarp; ++i) {
      if (first + i < count) __stcs(out + (first + i) * chunks + chunk, loaded[i]);
    }
  }
}

}  // namespace

void plain_gather_async(const Cache& cache, const void* gpu_rows, int64_t gpu_row_count,
                        const int64_t* positions, int64_t count, void* out, Stream stream) {
  const CacheView& view = cache.view();
  if (view.row_bytes % sizeof(float4) != 0) fail("the plain gather moves rows in 16-byte pieces");
  if (count == 0) return;
  constexpr int kRowsPerBlock = kWarpsPerBlock * kRowsPerWarp;
  plain_gather<<<(count + kRowsPerBlock - 1) / kRowsPerBlock, kWarpsPerBlock * 32, 0, stream>>>(
      reinterpret_cast<const float4*>(gpu_rows), gpu_row_count,
      reinterpret_cast<const float4*>(view.host_rows), view.row_bytes / sizeof(float4), positions,
      count, reinterpret_cast<float4*>(out));
  check(cudaGetLastError(), "launching a plain gather");
}

}  // namespace hotrow
