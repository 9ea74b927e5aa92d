#include <algorithm>
#include <numeric>

#include "cuda/base/runtime.h"
#include "cuda/kernels/row_chunk.cuh"
#include "cuda/lookup/any_bags.cuh"
#include "cuda/lookup/equal_bags.cuh"
#include "cuda/lookup/lookup.h"
#include "cuda/lookup/request_keys.cuh"
#include "cuda/lookup/tiered_lookup.h"

namespace hotrow {
namespace {

// Loads that a lane has in flight. With 128-wide rows, that is all of a warp's keys at once.
constexpr int kLoadsInFlight = 8;
// A group of lanes takes several short bags, to have about this many keys, if that still leaves
// enough lanes to fill the GPU twice.
constexpr int64_t kKeysPerGroup = 128, kFewestLanes = 1 << 18;
// With fewer keys than this, a further launch would cost more than a better kernel gains.
constexpr int64_t kFewestKeysForTwoKernels = 1 << 16;

// A warp resolves eight keys, then copies their rows as one run of chunks.
template <Storage S, int Values>
__device__ __forceinline__ void copy_rows(const Job& job, uint32_t block) {
  const LookupRequest& request = job.request;
  const int64_t warp = int64_t{block} * kWarpsPerBlock + threadIdx.x / kWarpSize;
  const int64_t first = warp * kKeysPerWarp;
  if (first >= request.count) return;
  const PendingKey key = load_key(request, min(first + quad_id(), request.count - 1));
  Reader reader(job.view, job.ticket, block);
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
  uint32_t block = Pools ? block_from_either_end() : blockIdx.x;
  const Job& job = jobs.find(block);
  if constexpr (Pools) {
    __shared__ PoolingScratch scratch;
    if (job.request.pooling.combiner != Combiner::kNone) {
      return job.vectorised ? Pooler<kPooledValues>(job, block, scratch).run()
                            : Pooler<1>(job, block, scratch).run();
    }
  }
  with_storage(job.view.format.storage, [&](auto storage) {
    constexpr Storage S = decltype(storage)::value;
    job.vectorised ? copy_rows<S, 4>(job, block) : copy_rows<S, 1>(job, block);
  });
}

// Only pooling can write FP8, or leave gaps between the rows. Each key is then a bag.
bool needs_pooling(const LookupRequest& request) {
  const bool has_gaps =
      request.out_stride != 0 && request.out_stride != request.cache->view().format.width;
  return request.pooling.combiner != Combiner::kNone || has_gaps || request.fp8_scale;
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

// `all_keys` counts the keys of all the requests that are launched together.
Job plan_pooling(const CacheView& view, const LookupRequest& request, int64_t all_keys) {
  Job job{view, request};
  const int64_t bags = request.pooling.bags;
  job.vectorised = view.format.width % kPooledValues == 0 &&
                   request.out_stride % kPooledValues == 0 &&
                   reinterpret_cast<uintptr_t>(request.out) % (request.fp8_scale ? 8 : 16) == 0;
  job.chunks = view.format.width / (job.vectorised ? kPooledValues : 1);
  // The groups' size does not depend on the output's alignment, as it decides the order of a sum.
  const uint32_t width = view.format.width,
                 widest = width % kPooledValues ? width : width / kPooledValues;
  while (1u << job.lane_bits < std::min(widest, kWarpSize)) ++job.lane_bits;
  job.out_chunks = request.out_stride / (job.vectorised ? kPooledValues : 1);
  job.keys_per_bag = request.count / bags;
  job.equal_bags_factor = request.pooling.finish(1, job.keys_per_bag);
  const int64_t keys_for_a_group =
      std::min(kKeysPerGroup, (all_keys << job.lane_bits) / kFewestLanes);
  const int64_t for_a_group = keys_for_a_group / std::max<int64_t>(job.keys_per_bag, 1);
  const int64_t groups = kBlockThreads >> job.lane_bits;
  job.bags_per_block =
      job.keys_per_bag > kLongestShortBag ? 1 : groups * std::max<int64_t>(for_a_group, 1);
  const int64_t blocks = (bags + job.bags_per_block - 1) / job.bags_per_block;
  job.ticket = LaunchTicket::next(blocks * kWarpsPerBlock, kWarpsPerBlock);
  return job;
}

template <int MaxJobs>
void launch(Kernel<MaxJobs> kernel, const Job* const* chosen, int count, Stream stream) {
  Jobs<MaxJobs> jobs;
  jobs.count = count;
  uint64_t blocks = 0;
  for (int i = 0; i < count; ++i) {
    jobs.items[i] = *chosen[i];
    jobs.first_blocks[i] = blocks;
    blocks += chosen[i]->ticket.blocks;
  }
  if (blocks > INT32_MAX) fail("found ", blocks, " blocks of keys, expected at most ", INT32_MAX);
  kernel<<<blocks, kBlockThreads, 0, stream>>>(jobs);
  check(cudaGetLastError(), "launching a lookup");
}

// Gives each job the kernel that suits it best, unless that would divide a small launch.
template <int MaxJobs>
void launch_jobs(const Job* jobs, int count, int64_t all_keys, Stream stream) {
  const auto best_kernel = [](const Job* job) -> Kernel<MaxJobs> {
    if constexpr (MaxJobs > 1) {
      if (has_equal_bags(*job)) return equal_bags_kernel_for<MaxJobs>(job->view.format.storage);
      if (job->request.pooling.combiner != Combiner::kNone) return lookup_kernel<MaxJobs, true>;
    }
    return lookup_kernel<MaxJobs, false>;
  };
  const Job* order[MaxJobs];
  std::iota(order, order + count, jobs);
  for (const Job **first = order, **end = order + count, **last; first < end; first = last) {
    Kernel<MaxJobs> kernel = best_kernel(*first);
    last = std::partition(first, end, [&](const Job* job) { return best_kernel(job) == kernel; });
    if (last < end && all_keys < kFewestKeysForTwoKernels) {
      kernel = lookup_kernel<MaxJobs, (MaxJobs > 1)>;
      last = end;
    }
    std::sort(first, last, [](auto* a, auto* b) { return a->keys_per_bag > b->keys_per_bag; });
    launch(kernel, first, last - first, stream);
  }
}

// Skips requests for tiered tables, unless their rows have been `gathered`. The kernel for a single
// job cannot pool.
template <int MaxJobs>
void plan_and_launch(const LookupRequest* requests, size_t count, Stream stream,
                     MissFetcher& misses, const CacheView* gathered = nullptr) {
  Job jobs[MaxJobs];
  int planned = 0;
  int64_t all_keys = 0;
  for (size_t i = 0; i < count; ++i) all_keys += requests[i].count;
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
    Job& job = jobs[planned++] =
        pooled ? plan_pooling(view, request, all_keys) : plan_copies(view, request);
    job.fetched = misses.fetch_async(requests[i], stream);
  }
  launch_jobs<MaxJobs>(jobs, planned, all_keys, stream);
}

}  // namespace

void lookup_async(const LookupRequest* requests, size_t count, Stream stream,
                  const MissBuffer* miss_buffer) {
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
  MissFetcher misses(miss_buffer);
  for (const LookupRequest* request = requests; request < requests + count; ++request) {
    if (!request->cache->is_tiered()) continue;
    request->cache->tiered_lookup().gather(*request, stream, [&](auto& view, auto& by_number) {
      plan_and_launch<kFewJobs>(&by_number, 1, stream, misses, &view);
    });
  }
  if (count == 1 && !needs_pooling(*requests))
    return plan_and_launch<1>(requests, count, stream, misses);
  if (count <= kFewJobs) return plan_and_launch<kFewJobs>(requests, count, stream, misses);
  for (size_t done = 0; done < count; done += kManyJobs) {
    plan_and_launch<kManyJobs>(requests + done, std::min<size_t>(kManyJobs, count - done), stream,
                               misses);
  }
}

void load_lookup_kernels() {
  load_kernels(lookup_kernel<1, false>, lookup_kernel<kFewJobs, false>,
               lookup_kernel<kFewJobs, true>, lookup_kernel<kManyJobs, false>,
               lookup_kernel<kManyJobs, true>);
  for (size_t storage = 0; storage < std::size(kStorageNames); ++storage) {
    load_kernels(equal_bags_kernel_for<kFewJobs>(Storage(storage)),
                 equal_bags_kernel_for<kManyJobs>(Storage(storage)));
  }
  load_miss_kernels();
}

}  // namespace hotrow
