#include <algorithm>

#include "cuda/base/runtime.h"
#include "cuda/kernels/row_chunk.cuh"
#include "cuda/lookup/lookup.h"
#include "cuda/lookup/pooled.cuh"
#include "cuda/lookup/request_keys.cuh"
#include "cuda/lookup/tiered_lookup.h"

namespace hotrow {
namespace {

// Loads that a lane has in flight. With 128-wide rows, that is all of a warp's keys at once.
constexpr int kLoadsInFlight = 8;
// Arguments are copied at each launch, so small launches get small argument blocks.
constexpr int kFewJobs = 4, kManyJobs = 64;
// A group of lanes takes several short bags, to have about this many keys, if that still leaves
// enough groups to fill the GPU.
constexpr int64_t kKeysPerGroup = 64, kFewestGroups = 2048;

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

// Without Pools the kernel needs fewer registers, so its occupancy is higher.
template <int MaxJobs, bool Pools>
__global__ void __launch_bounds__(kBlockThreads, Pools ? 5 : 8)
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
  if constexpr (Pools) {
    __shared__ PoolingScratch scratch;
    if (job.request.pooling.combiner != Combiner::kNone) {
      return job.vectorised ? Pooler<kPooledValues>(job, scratch).run()
                            : Pooler<1>(job, scratch).run();
    }
  }
  with_storage(job.view.format.storage, [&](auto storage) {
    constexpr Storage S = decltype(storage)::value;
    job.vectorised ? copy_rows<S, 4>(job, warp) : copy_rows<S, 1>(job, warp);
  });
}

// Only pooling can leave gaps between the rows that it writes, so each key is then a bag.
bool needs_pooling(const LookupRequest& request) {
  const bool has_gaps =
      request.out_stride != 0 && request.out_stride != request.cache->view().format.width;
  return request.pooling.combiner != Combiner::kNone || has_gaps;
}

Job plan_copies(const CacheView& view, const LookupRequest& request) {
  Job job{view, request};
  job.vectorised = view.format.width % 4 == 0 && reinterpret_cast<uintptr_t>(request.out) % 16 == 0;
  job.chunks = view.format.width / (job.vectorised ? 4 : 1);
  job.chunks_inverse = ((1u << 31) + job.chunks - 1) / job.chunks;
  job.ticket =
      LaunchTicket::next((request.count + kKeysPerWarp - 1) / kKeysPerWarp, kWarpsPerBlock);
  return job;
}

Job plan_pooling(const CacheView& view, const LookupRequest& request) {
  Job job{view, request};
  const int64_t bags = request.pooling.bags;
  job.vectorised = view.format.width % kPooledValues == 0 &&
                   request.out_stride % kPooledValues == 0 &&
                   reinterpret_cast<uintptr_t>(request.out) % 16 == 0;
  job.chunks = view.format.width / (job.vectorised ? kPooledValues : 1);
  // The groups' size does not depend on the output's alignment, as it decides the order of a sum.
  const uint32_t width = view.format.width,
                 widest = width % kPooledValues ? width : width / kPooledValues;
  while (1u << job.lane_bits < std::min(widest, kWarpSize)) ++job.lane_bits;
  job.out_chunks = request.out_stride / (job.vectorised ? kPooledValues : 1);
  job.keys_per_bag = request.count / bags;
  job.has_plain_bags = !request.pooling.offsets && !request.pooling.weights &&
                       !request.pooling.has_padding && job.keys_per_bag <= kLongestShortBag;
  const int64_t for_a_group =
      std::min(kKeysPerGroup / std::max<int64_t>(job.keys_per_bag, 1), bags / kFewestGroups);
  const int64_t groups = kBlockThreads >> job.lane_bits;
  job.bags_per_block =
      job.keys_per_bag > kLongestShortBag ? 1 : groups * std::max<int64_t>(for_a_group, 1);
  const int64_t blocks = (bags + job.bags_per_block - 1) / job.bags_per_block;
  job.ticket = LaunchTicket::next(blocks * kWarpsPerBlock, kWarpsPerBlock);
  return job;
}

// Skips requests for tiered tables, unless their rows have been `gathered`. The kernel for a single
// job cannot pool.
template <int MaxJobs>
void launch(const LookupRequest* requests, size_t count, Stream stream,
            const CacheView* gathered = nullptr) {
  Jobs<MaxJobs> jobs;
  jobs.count = 0;
  bool pools = false;
  for (size_t i = 0; i < count; ++i) {
    LookupRequest request = requests[i];
    const CacheView& view = gathered ? *gathered : request.cache->view();
    const bool pooled = needs_pooling(request);
    if (request.out_stride == 0) request.out_stride = view.format.width;
    if (pooled && request.pooling.combiner == Combiner::kNone) {
      request.pooling = {Combiner::kSum, false, 0, request.count};
    }
    const bool is_empty = (pooled ? request.pooling.bags : request.count) == 0;
    if (is_empty || (request.cache->is_tiered() && !gathered)) continue;
    jobs.items[jobs.count++] = (pooled ? plan_pooling : plan_copies)(view, request);
    pools |= pooled;
  }
  // The slowest blocks start first, so that the GPU does not wait for them at the end.
  std::sort(jobs.items, jobs.items + (pools ? jobs.count : 0),
            [](const Job& a, const Job& b) { return a.keys_per_bag > b.keys_per_bag; });
  uint64_t blocks = 0;
  for (int i = 0; i < jobs.count; ++i) {
    jobs.items[i].first_block = blocks;
    blocks += jobs.items[i].ticket.blocks;
  }
  if (blocks == 0) return;
  if (blocks > INT32_MAX) fail("found ", blocks, " blocks of keys, expected at most ", INT32_MAX);
  const auto kernel = pools ? lookup_kernel<MaxJobs, (MaxJobs > 1)> : lookup_kernel<MaxJobs, false>;
  kernel<<<blocks, kBlockThreads, 0, stream>>>(jobs);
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
      launch<kFewJobs>(&by_number, 1, stream, &view);
    });
  }
  if (count == 1 && !needs_pooling(*requests)) return launch<1>(requests, count, stream);
  if (count <= kFewJobs) return launch<kFewJobs>(requests, count, stream);
  for (size_t done = 0; done < count; done += kManyJobs) {
    launch<kManyJobs>(requests + done, std::min<size_t>(kManyJobs, count - done), stream);
  }
}

void load_lookup_kernels() {
  load_kernels(lookup_kernel<1, false>, lookup_kernel<kFewJobs, false>,
               lookup_kernel<kFewJobs, true>, lookup_kernel<kManyJobs, false>,
               lookup_kernel<kManyJobs, true>);
}

}  // namespace hotrow
