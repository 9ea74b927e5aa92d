// The arguments of a lookup kernel: a job for each request of the launch.
#pragma once

#include "cuda/kernels/reader.cuh"
#include "cuda/lookup/fetched_misses.cuh"
#include "cuda/lookup/lookup.h"

namespace hotrow {

// Small blocks spread a small batch evenly over the multiprocessors.
constexpr uint32_t kWarpsPerBlock = 4, kBlockThreads = kWarpsPerBlock * kWarpSize;

struct Job {
  CacheView view;
  LookupRequest request;
  LaunchTicket ticket;
  FetchedMisses fetched;
  // A lane moves one chunk of a row: several values if the job is vectorised, and otherwise one.
  uint32_t chunks;
  uint32_t chunks_inverse;  // ceil(2^31 / chunks)
  bool vectorised;
  // For pooling: a group of 2^lane_bits lanes reads a row, and a block takes this many bags.
  uint8_t lane_bits;
  uint16_t bags_per_block;
  int32_t out_chunks;       // The distance between rows of the output, in chunks.
  int64_t keys_per_bag;     // On average, if the bags have offsets.
  float equal_bags_factor;  // What the combiner makes of a sum of that many keys without weights.
};

// Arguments are copied at each launch, so small launches get small argument blocks.
constexpr int kFewJobs = 4, kManyJobs = 64;

template <int MaxJobs>
struct Jobs {
  int count;
  uint32_t first_blocks[MaxJobs];
  Job items[MaxJobs];

  // Returns the job that `block` belongs to, and makes `block` count from that job's first.
  __device__ const Job& find(uint32_t& block) const {
    int which = 0;
    for (int step = MaxJobs / 2; step > 0; step /= 2) {
      if (which + step < count && first_blocks[which + step] <= block) which += step;
    }
    block -= first_blocks[which];
    return items[which];
  }
};

template <int MaxJobs>
using Kernel = void (*)(Jobs<MaxJobs>);

// Jobs are sorted by the length of their bags, and pooling takes blocks from both ends in turn. So
// the slowest start first, and those that mostly read memory run beside those that mostly write it.
__device__ inline uint32_t block_from_either_end() {
  return blockIdx.x % 2 ? gridDim.x - 1 - blockIdx.x / 2 : blockIdx.x / 2;
}

}  // namespace hotrow
