// The reading side of the cache: how a warp turns keys into row addresses that stay valid.
#pragma once

#include "cuda/cache_view.h"

namespace hotrow {

constexpr uint32_t kWarpSize = 32;
constexpr uint32_t kWholeWarp = 0xFFFFFFFF;
// Four neighbouring lanes, a quad, share a key: each reads one of its places.
constexpr uint32_t kKeysPerWarp = kWarpSize / kPlacesPerKey;

__device__ inline uint32_t lane_id() { return threadIdx.x % kWarpSize; }
__device__ inline uint32_t quad_id() { return lane_id() / kPlacesPerKey; }
__device__ inline uint32_t lane_in_quad() { return threadIdx.x % kPlacesPerKey; }

// Entries move as one 128-bit word, so a key is never seen with another key's location.
__device__ inline IndexEntry load_entry(const IndexEntry* place) {
  uint64_t key, rest;
  asm volatile(
      "{ .reg .b128 word; ld.relaxed.gpu.global.b128 word, [%2]; mov.b128 {%0, %1}, word; }"
      : "=l"(key), "=l"(rest)
      : "l"(place)
      : "memory");
  return {static_cast<int64_t>(key), static_cast<uint32_t>(rest),
          static_cast<uint32_t>(rest >> 32)};
}

__device__ inline void store_entry(IndexEntry* place, IndexEntry entry) {
  asm volatile(
      "{ .reg .b128 word; mov.b128 word, {%1, %2}; st.relaxed.gpu.global.b128 [%0], word; }" ::"l"(
          place),
      "l"(entry.key), "l"(uint64_t{entry.heat} << 32 | entry.location)
      : "memory");
}

struct KeyList {
  const void* data;
  bool is_int64;

  __device__ int64_t operator[](int64_t i) const {
    return is_int64 ? __ldg(static_cast<const long long*>(data) + i)
                    : __ldg(static_cast<const int32_t*>(data) + i);
  }
};

// A probe that is under way. Starting several before finishing any overlaps their latency.
struct Probe {
  int64_t key;
  IndexEntry* place;
  IndexEntry entry;
};

// A warp's stay in the cache. No slot that it has seen is rewritten until it calls leave().
// The whole warp calls every method together.
class Reader {
 public:
  __device__ explicit Reader(const CacheView& view)
      : view_(view),
        shard_(view.shards +
               (blockIdx.x * (blockDim.x / kWarpSize) + threadIdx.x / kWarpSize) % kReaderShards) {
    // The evictor exchanges this word after unlinking its victims. If we come first it waits for
    // us; if it comes first, the acquire makes us see the victims unlinked.
    if (lane_id() == 0) {
      asm volatile("atom.acquire.gpu.global.add.u64 %0, [%1], 1;"
                   : "=l"(ticket_)
                   : "l"(&shard_->entered)
                   : "memory");
    }
    __syncwarp();
    ticket_ = __shfl_sync(kWholeWarp, ticket_, 0);
  }

  __device__ Probe start(int64_t key) const {
    if (view_.keys_are_32_bit) key = signed_key32(key);
    IndexEntry* place = view_.index.place(key, lane_in_quad());
    return {key, place, load_entry(place)};
  }

  // Gives the quad its key's row: null if the key is absent or not `wanted`. A key that is
  // resolved more than once should be `recorded` only once.
  __device__ const std::byte* finish(const Probe& probe, bool wanted, bool recorded = true) {
    const bool matches = wanted && holds(probe.entry, probe.key);
    uint32_t location = share_in_quad(matches, probe.entry.location);
    if (matches && recorded && view_.counts_heat) add_heat(probe);
    if (view_.index_is_partial) {
      const bool lacking = wanted && location == kNowhere;
      const uint32_t row = ask_host(probe.key, lacking, recorded);
      if (row != kNowhere) location = view_.capacity + row;
    }
    if (wanted && recorded) {
      // Lane 0 of a quad counts hits, lane 1 misses and lane 2 absent keys.
      const uint32_t outcome = location < view_.capacity ? 0 : location != kNowhere ? 1 : 2;
      tally_ += outcome == lane_in_quad();
    }
    return location == kNowhere ? nullptr : view_.row_at(location);
  }

  // Call only after using every value loaded from a row. Those loads have then completed, which is
  // all that the evictor needs; a release would also wait for the output stores.
  __device__ void leave() {
    __syncwarp();
    for (uint32_t step = kPlacesPerKey; step < kWarpSize; step *= 2) {
      tally_ += __shfl_xor_sync(kWholeWarp, tally_, step);
    }
    const bool signs_out = lane_id() == 3;
    unsigned long long* counter =
        signs_out ? &shard_->left[ticket_ >> kPhaseBit] : &shard_->hits + lane_in_quad();
    const unsigned long long amount = signs_out ? 1 : tally_;
    if (lane_id() < kPlacesPerKey && amount > 0) {
      asm volatile("red.relaxed.gpu.global.add.u64 [%0], %1;" ::"l"(counter), "l"(amount)
                   : "memory");
    }
  }

 private:
  static __device__ bool holds(const IndexEntry& entry, int64_t key) {
    return entry.key == key && entry.location != kNowhere;
  }

  static __device__ uint32_t share_in_quad(bool matches, uint32_t location) {
    const uint32_t leader = lane_id() - lane_in_quad();
    const uint32_t matching = __ballot_sync(kWholeWarp, matches) >> leader & 0xF;
    location = __shfl_sync(kWholeWarp, location, leader + __ffs(matching) - 1);
    return matching ? location : kNowhere;
  }

  __device__ void add_heat(const Probe& probe) const {
    // The ticket differs between replays of a graph, which a kernel argument would not.
    const bool drawn = static_cast<uint32_t>(ticket_) * 0x9E3779B1u >> 29 == quad_id();
    if (probe.entry.heat < kSampledHeat) {
      atomicAdd(&probe.place->heat, kHeatPerSighting);
    } else if (drawn && probe.entry.heat < kMaxHeat) {
      atomicAdd(&probe.place->heat, kHeatPerSighting * kKeysPerWarp);
    }
  }

  __device__ uint32_t ask_host(int64_t key, bool lacking, bool recorded) const {
    IndexEntry entry{0, kNowhere, 0};
    if (lacking) entry = *view_.host_index.place(key, lane_in_quad());
    const bool matches = holds(entry, key);
    const MissList& misses = view_.misses;
    if (matches && recorded && view_.counts_heat && __ldcg(misses.count) < misses.length) {
      const uint32_t position = atomicAdd(misses.count, 1);
      if (position < misses.length)
        __stcg(reinterpret_cast<long long*>(misses.keys) + position, key);
    }
    return share_in_quad(matches, entry.location);
  }

  const CacheView& view_;
  ReaderShard* shard_;
  unsigned long long ticket_ = 0;
  uint32_t tally_ = 0;
};

// The row address that quad `quad` holds.
__device__ inline const std::byte* row_of_quad(const std::byte* row, uint32_t quad) {
  return reinterpret_cast<const std::byte*>(
      __shfl_sync(kWholeWarp, reinterpret_cast<unsigned long long>(row), quad * kPlacesPerKey));
}

}  // namespace hotrow
