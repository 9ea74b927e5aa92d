#include <algorithm>

#include "cuda/base/runtime.h"
#include "cuda/kernels/reader.cuh"
#include "cuda/kernels/row_chunk.cuh"
#include "cuda/lookup/lookup.h"
#include "cuda/lookup/request_keys.cuh"
#include "cuda/lookup/tiered_lookup.h"

namespace hotrow {
namespace {

// Small blocks spread a small batch evenly over the multiprocessors.
constexpr uint32_t kWarpsPerBlock = 4;
// Loads that a lane has in flight. With 128-wide rows, that is all of a warp's keys at once.
constexpr int kLoadsInFlight = 8;
// Arguments are copied at each launch, so small launches get small argument blocks.
constexpr int kFewJobs = 4, kManyJobs = 64;

struct Job {
  CacheView view;
  LookupRequest request;
  LaunchTicket ticket;
  uint32_t first_block;
  uint32_t chunks;          // The number of chunks in a row.
  uint32_t chunks_inverse;  // ceil(2^31 / chunks)
  bool vectorised;

  __device__ Reader enter() const { return Reader(view, ticket, blockIdx.x - first_block); }
};

template <int MaxJobs>
struct Jobs {
  Job items[MaxJobs];
  int count;
};

// A warp resolves eight keys, then copies their rows as one run of chunks.
template <Storage S, int Values>
__device__ __forceinline__ void copy_rows(const Job& job, int64_t warp) {
  const LookupRequest& request = job.request;
  const int64_t first = warp * kKeysPerWarp;
  if (first >= request.count) return;
  const PendingKey key = load_key(request, min(first + quad_id(), request.count - 1));
  Reader reader = job.enter();
  const Probe probe = reader.start(key_of(request, key));
  const std::byte* own_row = reader.finish(probe, first + quad_id() < count_live_keys(request));

  const uint32_t run = min(int64_t{kKeysPerWarp}, request.count - first) * job.chunks;
  for (uint32_t base = 0; base < run; base += kLoadsInFlight * kWarpSize) {
    RowChunk<S, Values> loaded[kLoadsInFlight];
    bool found[kLoadsInFlight];
#pragma unroll
    for (int i = 0; i < kLoadsInFlight; ++i) {
      const uint32_t item = base + i * kWarpSize + lane_id();
      const uint32_t quad = __umulhi(2 * item, job.chunks_inverse);
      const std::byte* row = row_of_quad(own_row, quad);
      found[i] = item < run && row;
      if (found[i]) loaded[i].load(row, item - quad * job.chunks, job.view.format);
    }
#pragma unroll
    for (int i = 0; i < kLoadsInFlight; ++i) {
      const uint32_t item = base + i * kWarpSize + lane_id();
      float values[Values];
#pragma unroll
      for (int v = 0; v < Values; ++v) values[v] = found[i] ? loaded[i][v] : job.view.default_value;
      if (item < run) {
        store_chunk(request.out, request.out_is_fp16, first * job.chunks + item, values);
      }
    }
  }
  reader.leave();
}

// A warp sums one bag in key order, so the result does not depend on what is cached. Rows wider
// than the warp take several passes.
template <Storage S, int Values>
__device__ __forceinline__ void pool_rows(const Job& job, int64_t bag) {
  const LookupRequest& request = job.request;
  const Pooling& pooling = request.pooling;
  if (bag >= pooling.bags) return;
  const Pooling::Range range = pooling.range(bag, request.count);
  const int64_t end = min(range.end, count_live_keys(request));
  Reader reader = job.enter();
  for (uint32_t base = 0; base < job.chunks; base += kWarpSize) {
    const uint32_t chunk = min(base + lane_id(), job.chunks - 1);
    float sums[Values] = {}, total = 0;
    for (int64_t first = range.begin; first < end; first += kKeysPerWarp) {
      const int64_t position = min(first + quad_id(), end - 1);
      const int64_t key = key_of(request, load_key(request, position));
      const float own_weight = pooling.weights ? __ldg(pooling.weights + position) : 1;
      const bool is_member = first + quad_id() < end && pooling.is_member(key);
      const std::byte* own_row = reader.finish(reader.start(key), is_member, base == 0);
      const uint32_t members = __ballot_sync(kWholeWarp, is_member);
      RowChunk<S, Values> loaded[kKeysPerWarp];
      bool found[kKeysPerWarp];
#pragma unroll
      for (int quad = 0; quad < kKeysPerWarp; ++quad) {
        const std::byte* row = row_of_quad(own_row, quad);
        found[quad] = row;
        if (row) loaded[quad].load(row, chunk, job.view.format);
      }
#pragma unroll
      for (int quad = 0; quad < kKeysPerWarp; ++quad) {
        const float weight = __shfl_sync(kWholeWarp, own_weight, quad * kCellsPerKey);
        if (!(members >> quad * kCellsPerKey & 1)) continue;
        total += pooling.share(weight);
#pragma unroll
        for (int v = 0; v < Values; ++v) {
          // No fused multiply-add, so that the sum equals the host's bit for bit.
          sums[v] += __fmul_rn(weight, found[quad] ? loaded[quad][v] : job.view.default_value);
        }
      }
    }
#pragma unroll
    for (int v = 0; v < Values; ++v) sums[v] = pooling.finish(sums[v], total);
    if (base + lane_id() < job.chunks) {
      store_chunk(request.out, request.out_is_fp16, bag * job.chunks + chunk, sums);
    }
  }
  reader.leave();
}

// Without Pools the kernel needs fewer registers, so its occupancy is higher.
template <int MaxJobs, bool Pools>
__global__ void __launch_bounds__(kWarpsPerBlock* kWarpSize, Pools ? 4 : 8)
    lookup_kernel(const __grid_constant__ Jobs<MaxJobs> jobs) {
  int which = 0;  // Binary search for the job that this block belongs to.
  for (int step = MaxJobs / 2; step > 0; step /= 2) {
    if (which + step < jobs.count && jobs.items[which + step].first_block <= blockIdx.x) {
      which += step;
    }
  }
  const Job& job = jobs.items[which];
  const int64_t warp =
      int64_t{blockIdx.x - job.first_block} * kWarpsPerBlock + threadIdx.x / kWarpSize;
  with_storage(job.view.format.storage, [&](auto storage) {
    constexpr Storage S = decltype(storage)::value;
    if constexpr (Pools) {
      if (job.request.pooling.combiner != Combiner::kNone) {
        return job.vectorised ? pool_rows<S, 4>(job, warp) : pool_rows<S, 1>(job, warp);
      }
    }
    job.vectorised ? copy_rows<S, 4>(job, warp) : copy_rows<S, 1>(job, warp);
  });
}

// Skips requests for tiered tables, unless their rows have been `gathered`.
template <int MaxJobs>
void launch(const LookupRequest* requests, size_t count, Stream stream,
            const CacheView* gathered = nullptr) {
  Jobs<MaxJobs> jobs;
  jobs.count = 0;
  uint64_t blocks = 0;
  bool pools = false;
  for (const LookupRequest* request = requests; request < requests + count; ++request) {
    const bool pooled = request->pooling.combiner != Combiner::kNone;
    const int64_t warps =
        pooled ? request->pooling.bags : (request->count + kKeysPerWarp - 1) / kKeysPerWarp;
    if (warps == 0 || (request->cache->is_tiered() && !gathered)) continue;
    const CacheView& view = gathered ? *gathered : request->cache->view();
    const bool vectorised =
        view.format.width % 4 == 0 && reinterpret_cast<uintptr_t>(request->out) % 16 == 0;
    const uint32_t chunks = view.format.width / (vectorised ? 4 : 1);
    const uint32_t inverse = ((1u << 31) + chunks - 1) / chunks;
    const LaunchTicket ticket = LaunchTicket::next(warps, kWarpsPerBlock);
    jobs.items[jobs.count++] =
        Job{view, *request, ticket, static_cast<uint32_t>(blocks), chunks, inverse, vectorised};
    blocks += ticket.blocks;
    pools |= pooled;
  }
  if (blocks == 0) return;
  if (blocks > INT32_MAX) fail("found ", blocks, " blocks of keys, expected at most ", INT32_MAX);
  const auto kernel = pools ? lookup_kernel<MaxJobs, true> : lookup_kernel<MaxJobs, false>;
  kernel<<<blocks, kWarpsPerBlock * kWarpSize, 0, stream>>>(jobs);
  check(cudaGetLastError(), "launching a lookup");
}

}  // namespace

void lookup_async(const LookupRequest* requests, size_t count, Stream stream) {
  if (count == 0) return;
  check_no_gpu_fault();
  const int device = requests->cache->device();
  for (size_t i = 0; i < count; ++i) {
    requests[i].cache->table().check_not_stale();
    if (requests[i].cache->device() != device) {
      fail("found caches on GPUs ", device, " and ", requests[i].cache->device(),
           " in one lookup, expected one GPU");
    }
  }
  const DeviceScope scope(device);
  for (const LookupRequest* request = requests; request < requests + count; ++request) {
    if (!request->cache->is_tiered()) continue;
    request->cache->tiered_lookup().gather(*request, stream, [&](auto& view, auto& by_number) {
      launch<1>(&by_number, 1, stream, &view);
    });
  }
  if (count == 1) return launch<1>(requests, count, stream);
  if (count <= kFewJobs) return launch<kFewJobs>(requests, count, stream);
  for (size_t done = 0; done < count; done += kManyJobs) {
    launch<kManyJobs>(requests + done, std::min<size_t>(kManyJobs, count - done), stream);
  }
}

void load_lookup_kernels() {
  load_kernels(lookup_kernel<1, false>, lookup_kernel<1, true>, lookup_kernel<kFewJobs, false>,
               lookup_kernel<kFewJobs, true>, lookup_kernel<kManyJobs, false>,
               lookup_kernel<kManyJobs, true>);
}

}  // namespace hotrow
