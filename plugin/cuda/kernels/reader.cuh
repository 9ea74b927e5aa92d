// The reading side of the cache: how a warp turns keys into row addresses that stay valid.
#pragma once

#include "cuda/kernels/cache_view.h"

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

// The location that `epoch` sees behind a mark.
__device__ inline uint32_t resolve_mark(const Change* change, uint32_t mark, Epoch epoch) {
  const uint2 sides = __ldcg(reinterpret_cast<const uint2*>(&change->before));
  return epoch.choose(mark, sides.x, sides.y);
}

// What an entry of the host's index means on the GPU.
__device__ inline uint32_t from_host(const CacheView& view, uint32_t row, Epoch epoch) {
  if (is_mark(row)) row = resolve_mark(view.host_changes + (row - kFirstMark), row, epoch);
  return view.location_of_host_row(row);
}

__device__ inline bool holds(const IndexEntry& entry, int64_t key) {
  return entry.key == key && entry.location != kNowhere;
}

// A key on its way from memory. Nothing waits for it before value(), so it can be loaded ahead of
// the sign-in; choosing between a 32-bit load and a 64-bit one would wait.
class PendingKey {
 public:
  PendingKey() = default;
  __device__ PendingKey(const void* keys, bool are_int64, int64_t i) : is_int64_(are_int64) {
    const int32_t* words = static_cast<const int32_t*>(keys) + (i << are_int64);
    low_ = __ldg(words);
    high_ = __ldg(words + are_int64);
  }

  __device__ int64_t value() const {
    return uint64_t{static_cast<uint32_t>(is_int64_ ? high_ : low_ >> 31)} << 32 |
           static_cast<uint32_t>(low_);
  }

 private:
  int32_t low_, high_;
  bool is_int64_;
};

// A probe that is under way. Starting several before finishing any overlaps their latency.
struct Probe {
  int64_t key;
  IndexEntry* place;
  IndexEntry entry;
};

// A warp's stay in the cache. No slot that it has seen is rewritten until it calls leave().
// The whole warp calls every method together, and every warp that has work makes one Reader.
class Reader {
 public:
  // `block` counts from the first of the passage.
  __device__ Reader(const CacheView& view, const Passage& passage, uint32_t block)
      : view_(view), passage_(passage) {
    if (threadIdx.x == 0) {
      const uint32_t warps =
          block + 1 == passage.blocks ? passage.last_warps : blockDim.x / kWarpSize;
      const uint32_t step = block == 0 ? passage.first_step : passage.step;
      // The evictor exchanges this word after unlinking its victims. If we come first it waits for
      // us; if it comes first, the acquire makes us see the victims unlinked.
      unsigned long long entered;
      asm volatile("atom.acquire.gpu.global.add.u64 %0, [%1], %2;"
                   : "=l"(entered)
                   : "l"(&shard().entered), "l"(uint64_t{step} << 32 | warps * Notice::kOneWarp)
                   : "memory");
      uint32_t word = entered;
      if (rarely(word & Notice::kAskGate)) {
        const uint32_t gate = atomicAdd(&view.readers->gates[passage.gate], step);
        word = (word & ~Notice::kParity) | (gate & Notice::kParity);
      }
      block_ticket() = word;
    }
    __syncthreads();
    ticket_ = block_ticket();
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
    if (rarely(view_.index_is_partial | (epoch().depth > 0))) {
      location = look_further(probe.key, location, wanted, recorded);
    }
    if (rarely(is_mark(location))) {
      location = resolve_mark(view_.changes + (location - kFirstMark) / 2, location, epoch());
    }
    if (wanted && recorded) {
      // Lane 0 of a quad counts hits, lane 1 misses and lane 2 absent keys.
      const uint32_t outcome = location < view_.first_host ? 0 : location != kNowhere ? 1 : 2;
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
    unsigned long long* counter = signs_out ? &shard().left[(block_ticket() & Notice::kPhase) != 0]
                                            : &shard().hits + lane_in_quad();
    const unsigned long long amount = signs_out ? Notice::kOneWarp : tally_;
    if (lane_id() < kPlacesPerKey && amount > 0) {
      asm volatile("red.relaxed.gpu.global.add.u64 [%0], %1;" ::"l"(counter), "l"(amount)
                   : "memory");
    }
  }

 private:
  // The word that the block found as it signed in, with its launch's epoch.
  static __device__ uint32_t& block_ticket() {
    __shared__ uint32_t word;
    return word;
  }

  __device__ Epoch epoch() const { return Notice::epoch(ticket_); }

  __device__ ReaderShard& shard() const {
    return view_.readers->shards[blockIdx.x % kShardsPerGate * kGates + passage_.gate];
  }

  static __device__ uint32_t share_in_quad(bool matches, uint32_t location) {
    const uint32_t leader = lane_id() - lane_in_quad();
    const uint32_t matching = __ballot_sync(kWholeWarp, matches) >> leader & 0xF;
    location = __shfl_sync(kWholeWarp, location, leader + __ffs(matching) - 1);
    return matching ? location : kNowhere;
  }

  __device__ void add_heat(const Probe& probe) const {
    // The ticket differs between replays of a graph, which a kernel argument would not.
    const uint32_t warp = ticket_ / Notice::kOneWarp + threadIdx.x / kWarpSize;
    const bool drawn = warp * 0x9E3779B1u >> 29 == quad_id();
    if (probe.entry.heat < kSampledHeat) {
      atomicAdd(&probe.place->heat, kHeatPerSighting);
    } else if (drawn && probe.entry.heat < kMaxHeat) {
      atomicAdd(&probe.place->heat, kHeatPerSighting * kKeysPerWarp);
    }
  }

  // For keys that the first probe did not find: the annex, or else all of the host's index.
  __device__ uint32_t look_further(int64_t key, uint32_t location, bool wanted,
                                   bool recorded) const {
    const bool on_host = view_.index_is_partial;
    const IndexView& index = on_host ? view_.host_index : view_.index;
#pragma unroll 1
    for (uint32_t round = on_host ? 0 : 1; round <= epoch().depth; ++round) {
      const bool lacking = wanted && location == kNowhere;
      if (!__any_sync(kWholeWarp, lacking)) break;
      Probe probe{key, index.place(key, lane_in_quad(), round), {0, kNowhere, 0}};
      if (lacking) probe.entry = load_entry(probe.place);
      const bool matches = holds(probe.entry, key);
      if (matches && recorded && view_.counts_heat) on_host ? list_miss(key) : add_heat(probe);
      if (matches && on_host)
        probe.entry.location = from_host(view_, probe.entry.location, epoch());
      const uint32_t found = share_in_quad(matches, probe.entry.location);
      if (lacking) location = found;
    }
    return location;
  }

  __device__ void list_miss(int64_t key) const {
    const MissList& misses = view_.misses;
    if (__ldcg(misses.count) >= misses.length) return;
    const uint32_t position = atomicAdd(misses.count, 1);
    if (position < misses.length) __stcg(reinterpret_cast<long long*>(misses.keys) + position, key);
  }

  const CacheView& view_;
  const Passage& passage_;
  uint32_t ticket_;
  uint32_t tally_ = 0;
};

// The row address that quad `quad` holds.
__device__ inline const std::byte* row_of_quad(const std::byte* row, uint32_t quad) {
  return reinterpret_cast<const std::byte*>(
      __shfl_sync(kWholeWarp, reinterpret_cast<unsigned long long>(row), quad * kPlacesPerKey));
}

}  // namespace hotrow
