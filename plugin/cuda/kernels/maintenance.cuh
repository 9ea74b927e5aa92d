// Helpers for the kernels that change a cache.
#pragma once

#include "cuda/base/runtime.h"
#include "cuda/kernels/reader.cuh"

namespace hotrow {

constexpr uint32_t kThreads = 256;

__device__ inline uint64_t thread_id() { return uint64_t{blockIdx.x} * blockDim.x + threadIdx.x; }
__device__ inline uint64_t thread_count() { return uint64_t{gridDim.x} * blockDim.x; }

inline void check_launch() { check(cudaGetLastError(), "launching cache maintenance"); }

template <typename Word>
__device__ void copy_words(const std::byte* from, std::byte* to, uint32_t bytes) {
  for (uint32_t word = lane_id(); word < bytes / sizeof(Word); word += kWarpSize) {
    reinterpret_cast<Word*>(to)[word] = __ldcg(reinterpret_cast<const Word*>(from) + word);
  }
}

// A whole warp must call this together.
__device__ inline void copy_row(const std::byte* from, std::byte* to, uint32_t bytes) {
  if (bytes % sizeof(uint4) == 0) return copy_words<uint4>(from, to, bytes);
  if (bytes % sizeof(uint2) == 0) return copy_words<uint2>(from, to, bytes);
  if (bytes % sizeof(uint32_t) == 0) return copy_words<uint32_t>(from, to, bytes);
  copy_words<uint16_t>(from, to, bytes);
}

// Waits for a grace period. It must run in one block, with a thread for each shard. It publishes
// `epoch_word` to later blocks, and waits for every warp that has already registered. That
// terminates, because those warps are running and wait for nothing, and later ones count in the
// other phase.
__device__ inline void wait_for_readers(ReaderState& readers, uint32_t epoch_word) {
  ReaderShard& shard = readers.shards[threadIdx.x];
  const uint32_t phase = __ldcg(&shard.entered) & EpochWord::kPhase;
  __threadfence();
  const unsigned long long word =
      atomicExch(&shard.entered, epoch_word | (phase ^ EpochWord::kPhase));
  // No shard has 2^22 warps at once, so the low half tells when they have all left.
  unsigned long long& left = shard.left[phase != 0];
  const unsigned long long entered = word - word % EpochWord::kOneWarp;
  while (static_cast<uint32_t>(entered - atomicAdd(&left, 0)) != 0) __nanosleep(1000);
  const uint32_t steps = (entered - atomicExch(&left, 0)) >> 32;
  // Blocks that had to ask the gate have already added their steps to it.
  if (!(word & EpochWord::kAskGate)) atomicAdd(&readers.gates[threadIdx.x % kGates], steps);
  __threadfence();
  __syncthreads();
}

}  // namespace hotrow
