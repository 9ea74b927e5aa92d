#include "cuda/base/runtime.h"
#include "cuda/kernels/reader.cuh"
#include "cuda/kernels/row_chunk.cuh"
#include "cuda/lookup/interaction.h"
#include "cuda/lookup/tiered_lookup.h"

namespace hotrow {
namespace {

constexpr int kVectors = Interaction::kMaxVectors;
// A warp takes one sample. Quad q holds vectors q, q + 8, q + 16 and q + 24.
constexpr int kVectorsPerQuad = kVectors / kKeysPerWarp;
constexpr int kWarpsPerBlock = 2;
// Rows of the shared tile, padded against bank conflicts and aligned for 16-byte reads.
constexpr int kTileStride = kVectors + 4;
constexpr int kTileSize = kVectors * kTileStride;
// After its tile, a warp's shared memory holds a zero and then the dense vector, so that every
// output column is one offset into it.
constexpr int kZeroOffset = kTileSize, kDenseOffset = kTileSize + 4;
// Columns that a lane writes at once, where the output's shape allows.
constexpr int kColumnsPerStore = 4;

__host__ __device__ int shared_floats_per_warp(uint32_t width) {
  return kDenseOffset + ((width + 3) & ~3u);
}

struct Job {
  CacheView view;
  InteractionRequest request;
  LaunchTicket ticket;
  const uint16_t* sources;  // For each output column, its offset in shared memory.
  int keys_per_sample;
  int column_count;
  bool vectorised;
};

using QuadRows = const std::byte* [kVectorsPerQuad];

// Returns the warp's shared memory.
__device__ __forceinline__ float* stage_dense(const Job& job, int64_t sample) {
  extern __shared__ float4 shared[];
  const uint32_t width = job.view.format.width;
  float* tile =
      reinterpret_cast<float*>(shared) + threadIdx.x / kWarpSize * shared_floats_per_warp(width);
  if (lane_id() == 0) tile[kZeroOffset] = 0;
  const auto stage = [&](const auto* dense) {
    // All of a pass's loads are issued before any is stored, or each would wait for the last.
    constexpr uint32_t kInFlight = 4;
#pragma unroll 1
    for (uint32_t first = lane_id(); first < width; first += kInFlight * kWarpSize) {
      std::decay_t<decltype(*dense)> loaded[kInFlight];
#pragma unroll
      for (uint32_t i = 0; i < kInFlight; ++i) {
        loaded[i] = __ldg(dense + sample * width + min(first + i * kWarpSize, width - 1));
      }
#pragma unroll
      for (uint32_t i = 0; i < kInFlight; ++i) {
        if (first + i * kWarpSize < width) tile[kDenseOffset + first + i * kWarpSize] = loaded[i];
      }
    }
  };
  job.request.is_fp16 ? stage(static_cast<const __half*>(job.request.dense))
                      : stage(static_cast<const float*>(job.request.dense));
  return tile;
}

// Leaves null for the dense vector, for absent keys, and for vectors past the last. Those last
// ones compute with the default value, but no output column reads their products.
__device__ __forceinline__ Reader start_sample(const Job& job, int64_t sample, QuadRows& rows,
                                               float*& tile) {
  PendingKey own_keys[kVectorsPerQuad];
#pragma unroll
  for (int i = 0; i < kVectorsPerQuad; ++i) {
    const int slot = static_cast<int>(i * kKeysPerWarp + quad_id()) - 1;
    own_keys[i] = {job.request.keys, job.request.keys_are_int64,
                   sample * job.keys_per_sample + max(0, min(slot, job.keys_per_sample - 1))};
  }
  const uint32_t live_samples =
      job.request.live_samples ? __ldg(job.request.live_samples) : UINT32_MAX;
  Reader reader(job.view, job.ticket, blockIdx.x);
  Probe probes[kVectorsPerQuad];
#pragma unroll
  for (int i = 0; i < kVectorsPerQuad; ++i) probes[i] = reader.start(own_keys[i].value());
  tile = stage_dense(job, sample);  // This overlaps the probes' latency.
  __syncwarp();
  const bool live = static_cast<uint32_t>(sample) < live_samples;
#pragma unroll
  for (int i = 0; i < kVectorsPerQuad; ++i) {
    const int vector = i * kKeysPerWarp + quad_id();
    rows[i] = reader.finish(probes[i], live && vector >= 1 && vector <= job.keys_per_sample);
  }
  return reader;
}

// The tile holds the product of vectors i and j at [i][j], at least for i >= j.
template <int Columns>
__device__ __forceinline__ void write_chunks(const Job& job, int64_t sample, const float* tile) {
  using Offsets = Word<Columns * sizeof(uint16_t)>;
  const uint32_t chunks = job.column_count / Columns;
#pragma unroll 4
  for (uint32_t chunk = lane_id(); chunk < chunks; chunk += kWarpSize) {
    const Offsets offsets = __ldg(reinterpret_cast<const Offsets*>(job.sources) + chunk);
    float values[Columns];
#pragma unroll
    for (int i = 0; i < Columns; ++i)
      values[i] = tile[reinterpret_cast<const uint16_t*>(&offsets)[i]];
    store_chunk(job.request.out, job.request.is_fp16, sample * chunks + chunk, values);
  }
}

__device__ __forceinline__ void write_columns(const Job& job, int64_t sample, const float* tile) {
  job.vectorised ? write_chunks<kColumnsPerStore>(job, sample, tile)
                 : write_chunks<1>(job, sample, tile);
}

#if __CUDA_ARCH__ >= 800
__device__ inline uint32_t pack_halves(float low, float high) {
  const __half2 pair = __floats2half2_rn(low, high);
  return *reinterpret_cast<const uint32_t*>(&pair);
}

template <Storage S, int Values>
__device__ inline uint32_t half_pair(const RowChunk<S, Values>& chunk, int pair) {
  if constexpr (S == Storage::kFp16) return reinterpret_cast<const uint32_t*>(&chunk.bits)[pair];
  return pack_halves(chunk[2 * pair], chunk[2 * pair + 1]);
}

// sums += (16 vectors: `upper` and `lower`) x (8 vectors: `other`), over 16 elements.
__device__ inline void multiply(float (&sums)[4], const uint32_t (&upper)[2],
                                const uint32_t (&lower)[2], const uint32_t (&other)[2]) {
  asm("mma.sync.aligned.m16n8k16.row.col.f32.f16.f16.f32 "
      "{%0, %1, %2, %3}, {%4, %5, %6, %7}, {%8, %9}, {%0, %1, %2, %3};"
      : "+f"(sums[0]), "+f"(sums[1]), "+f"(sums[2]), "+f"(sums[3])
      : "r"(upper[0]), "r"(lower[0]), "r"(upper[1]), "r"(lower[1]), "r"(other[0]), "r"(other[1]));
}
#endif

// Both operands are the same matrix, and a dot product does not depend on the order of its
// elements. So whatever contiguous piece of a row a lane loads is already a valid mma fragment for
// both, and rows go from memory to the tensor cores with no staging.
template <Storage S>
__global__ void __launch_bounds__(kWarpsPerBlock* kWarpSize, 8)
    tensor_core_kernel(const __grid_constant__ Job job) {
#if __CUDA_ARCH__ >= 800
  constexpr int kValues = sizeof(Stored<S>) == 2 ? 8 : 4;
  constexpr int kChunksInFlight = 4;
  // The 16 x 8 blocks that cover the lower triangle: block row, then block column.
  constexpr int kBlocks[6][2] = {{0, 0}, {0, 1}, {1, 0}, {1, 1}, {1, 2}, {1, 3}};
  const int64_t sample = int64_t{blockIdx.x} * kWarpsPerBlock + threadIdx.x / kWarpSize;
  if (sample >= job.request.samples) return;
  QuadRows rows;
  float* tile;
  Reader reader = start_sample(job, sample, rows, tile);

  const RowFormat format = job.view.format;
  const uint32_t chunks = format.width / kValues;
  const uint32_t default_pair = pack_halves(job.view.default_value, job.view.default_value);
  float sums[6][4] = {};
  for (uint32_t base = 0; base < chunks; base += kChunksInFlight * kCellsPerKey) {
    RowChunk<S, kValues> loaded[kChunksInFlight][kVectorsPerQuad];
#pragma unroll
    for (int step = 0; step < kChunksInFlight; ++step) {
      const uint32_t chunk = base + step * kCellsPerKey + lane_in_quad();
#pragma unroll
      for (int i = 0; i < kVectorsPerQuad; ++i) {
        if (chunk < chunks && rows[i]) loaded[step][i].load(rows[i], chunk, format);
      }
    }
#pragma unroll
    for (int step = 0; step < kChunksInFlight; ++step) {
      const uint32_t chunk = base + step * kCellsPerKey + lane_in_quad();
      const bool inside = chunk < chunks;
      const uint32_t filler = inside ? default_pair : 0;
#pragma unroll
      for (int first_pair = 0; first_pair < kValues / 2; first_pair += 2) {
        uint32_t fragments[kVectorsPerQuad][2];
#pragma unroll
        for (int i = 0; i < kVectorsPerQuad; ++i) {
#pragma unroll
          for (int p = 0; p < 2; ++p) {
            fragments[i][p] =
                inside && rows[i] ? half_pair(loaded[step][i], first_pair + p) : filler;
          }
        }
        if (inside && quad_id() == 0) {
          const float4 dense = *reinterpret_cast<const float4*>(tile + kDenseOffset +
                                                                chunk * kValues + 2 * first_pair);
          fragments[0][0] = pack_halves(dense.x, dense.y);
          fragments[0][1] = pack_halves(dense.z, dense.w);
        }
#pragma unroll
        for (int b = 0; b < 6; ++b) {
          multiply(sums[b], fragments[2 * kBlocks[b][0]], fragments[2 * kBlocks[b][0] + 1],
                   fragments[kBlocks[b][1]]);
        }
      }
    }
  }

#pragma unroll
  for (int b = 0; b < 6; ++b) {
    float* corner = tile + (16 * kBlocks[b][0] + quad_id()) * kTileStride + 8 * kBlocks[b][1] +
                    2 * lane_in_quad();
    *reinterpret_cast<float2*>(corner) = {sums[b][0], sums[b][1]};
    *reinterpret_cast<float2*>(corner + 8 * kTileStride) = {sums[b][2], sums[b][3]};
  }
  __syncwarp();
  reader.leave();
  write_columns(job, sample, tile);
#else
  __trap();
#endif
}

// The warp stages 32 elements of every vector in the tile; lane i then multiplies vector i by all.
template <Storage S>
__global__ void __launch_bounds__(kWarpsPerBlock* kWarpSize)
    portable_kernel(const __grid_constant__ Job job) {
  const int64_t sample = int64_t{blockIdx.x} * kWarpsPerBlock + threadIdx.x / kWarpSize;
  if (sample >= job.request.samples) return;
  QuadRows rows;
  float* tile;
  Reader reader = start_sample(job, sample, rows, tile);

  const RowFormat format = job.view.format;
  float sums[kVectors] = {};
  for (uint32_t base = 0; base < format.width; base += kWarpSize) {
    const uint32_t element = base + lane_id();
    const bool inside = element < format.width;
    RowChunk<S, 1> loaded[kVectors];
    uint32_t found = 0;
#pragma unroll
    for (int vector = 1; vector < kVectors; ++vector) {
      const std::byte* row = row_of_quad(rows[vector / kKeysPerWarp], vector % kKeysPerWarp);
      if (inside && row) loaded[vector].load(row, element, format);
      found |= uint32_t{row != nullptr} << vector;
    }
    tile[lane_id()] = inside ? tile[kDenseOffset + element] : 0;
#pragma unroll
    for (int vector = 1; vector < kVectors; ++vector) {
      float value = found >> vector & 1 ? loaded[vector][0] : job.view.default_value;
      // Round to FP16, as the tensor-core kernel does.
      if (job.request.is_fp16) value = __half2float(__float2half_rn(value));
      tile[vector * kTileStride + lane_id()] = inside ? value : 0;
    }
    __syncwarp();
    for (uint32_t at = 0; at < min(kWarpSize, format.width - base); at += 4) {
      const float4 own = *reinterpret_cast<const float4*>(tile + lane_id() * kTileStride + at);
#pragma unroll
      for (int vector = 0; vector < kVectors; ++vector) {
        const float4 other = *reinterpret_cast<const float4*>(tile + vector * kTileStride + at);
        sums[vector] = fmaf(own.x, other.x, fmaf(own.y, other.y, sums[vector]));
        sums[vector] = fmaf(own.z, other.z, fmaf(own.w, other.w, sums[vector]));
      }
    }
    __syncwarp();
  }
#pragma unroll
  for (int vector = 0; vector < kVectors; ++vector) {
    tile[lane_id() * kTileStride + vector] = sums[vector];
  }
  __syncwarp();
  reader.leave();
  write_columns(job, sample, tile);
}

std::vector<uint16_t> tile_sources(const std::vector<int32_t>& columns, int keys_per_sample,
                                   int width) {
  if (keys_per_sample < 1 || keys_per_sample >= kVectors) {
    fail("found ", keys_per_sample, " keys a sample, expected 1 to ", kVectors - 1);
  }
  if (width > Interaction::kMaxWidth) {
    fail("found width ", width, ", expected at most ", Interaction::kMaxWidth);
  }
  const int n = keys_per_sample + 1;
  std::vector<uint16_t> sources;
  for (const int32_t v : columns) {
    if (v < -1 || v >= n * n + width) {
      fail("found ", v, " in columns, expected -1 to ", n * n + width - 1);
    }
    if (v == -1) {
      sources.push_back(kZeroOffset);
    } else if (v >= n * n) {
      sources.push_back(kDenseOffset + v - n * n);
    } else {
      sources.push_back(std::max(v / n, v % n) * kTileStride + std::min(v / n, v % n));
    }
  }
  return sources;
}

}  // namespace

Interaction::Interaction(std::shared_ptr<Cache> cache, int keys_per_sample,
                         const std::vector<int32_t>& columns, bool portable)
    : cache_(std::move(cache)),
      keys_per_sample_(keys_per_sample),
      column_count_(columns.size()),
      sources_(cache_->device(), columns.size() * sizeof(uint16_t), "Lower gpucacheper") {
  const BackgroundScope scope(cache_->device());
  const RowFormat format = cache_->view().format;
  sources_.upload(tile_sources(columns, keys_per_sample, format.width).data(), sources_.bytes(),
                  cudaStreamPerThread);
  with_storage(format.storage, [&](auto storage) {
    constexpr Storage S = decltype(storage)::value;
    load_kernels(tensor_core_kernel<S>, portable_kernel<S>);
    // Check the architecture that the kernel was compiled for, which may be older than the GPU's.
    cudaFuncAttributes built;
    check(cudaFuncGetAttributes(&built, tensor_core_kernel<S>), "inspecting a kernel");
    uses_tensor_cores_ = !portable && built.ptxVersion >= 80 && format.width % 8 == 0;
  });
}

void Interaction::run_async(const InteractionRequest& request, Stream stream) const {
  if (request.samples == 0) return;
  check_no_gpu_fault();
  cache_->table().check_not_stale();
  const DeviceScope scope(cache_->device());
  if (!cache_->is_tiered()) return launch(cache_->view(), request, stream);
  const LookupRequest keys{cache_.get(),
                           request.keys,
                           request.keys_are_int64,
                           request.samples * keys_per_sample_,
                           nullptr,
                           false,
                           {},
                           request.live_samples,
                           keys_per_sample_};
  cache_->tiered_lookup().gather(keys, stream,
                                 [&](const CacheView& view, const LookupRequest& numbers) {
                                   InteractionRequest by_number = request;
                                   by_number.keys = numbers.keys;
                                   by_number.keys_are_int64 = numbers.keys_are_int64;
                                   launch(view, by_number, stream);
                                 });
}

void Interaction::launch(const CacheView& view, const InteractionRequest& request,
                         Stream stream) const {
  const LaunchTicket ticket = LaunchTicket::next(request.samples, kWarpsPerBlock);
  const bool vectorised =
      column_count_ % kColumnsPerStore == 0 && reinterpret_cast<uintptr_t>(request.out) % 16 == 0;
  const Job job{view,
                request,
                ticket,
                reinterpret_cast<const uint16_t*>(sources_.data()),
                keys_per_sample_,
                column_count_,
                vectorised};
  const bool tensor_cores = uses_tensor_cores_ && request.is_fp16;
  const size_t shared_bytes =
      kWarpsPerBlock * shared_floats_per_warp(job.view.format.width) * sizeof(float);
  with_storage(job.view.format.storage, [&](auto storage) {
    constexpr Storage S = decltype(storage)::value;
    const auto kernel = tensor_cores ? tensor_core_kernel<S> : portable_kernel<S>;
    kernel<<<ticket.blocks, kWarpsPerBlock * kWarpSize, shared_bytes, stream>>>(job);
  });
  check(cudaGetLastError(), "launching an interaction");
}

}  // namespace hotrow
