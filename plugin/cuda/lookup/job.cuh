// One request's part of a lookup kernel's launch.
#pragma once

#include "cuda/kernels/reader.cuh"
#include "cuda/lookup/lookup.h"

namespace hotrow {

// Small blocks spread a small batch evenly over the multiprocessors.
constexpr uint32_t kWarpsPerBlock = 4, kBlockThreads = kWarpsPerBlock * kWarpSize;

struct Job {
  CacheView view;
  LookupRequest request;
  LaunchTicket ticket;
  uint32_t first_block;
  // A lane moves one chunk of a row: several values if the job is vectorised, and otherwise one.
  uint32_t chunks;
  uint32_t chunks_inverse;  // ceil(2^31 / chunks)
  bool vectorised;
  // For pooling: a group of 2^lane_bits lanes reads a row, and a block takes this many bags.
  uint8_t lane_bits;
  uint16_t bags_per_block;
  // The bags are short and of one length, and have neither weights nor padding.
  bool has_plain_bags;
  int32_t out_chunks;    // The distance between rows of the output, in chunks.
  int64_t keys_per_bag;  // On average, if the bags have offsets.

  __device__ Reader enter() const { return Reader(view, ticket, blockIdx.x - first_block); }
};

}  // namespace hotrow
