// How a warp turns keys into row addresses that stay valid. cache_view.h explains the protocol.
#pragma once

#include "cuda/kernels/cache_view.h"

namespace hotrow {

constexpr uint32_t kWarpSize = 32;
constexpr uint32_t kWholeWarp = 0xFFFFFFFF;
// Four neighbouring lanes, a quad, share a key: each reads one of its cells.
constexpr uint32_t kKeysPerWarp = kWarpSize / kCellsPerKey;

__device__ inline uint32_t lane_id() { return threadIdx.x % kWarpSize; }
__device__ inline uint32_t quad_id() { return lane_id() / kCellsPerKey; }
__device__ inline uint32_t lane_in_quad() { return threadIdx.x % kCellsPerKey; }

// An entry is loaded and stored as one 128-bit word, so a key is never seen with another key's
// location.
__device__ inline IndexEntry load_entry(const IndexEntry* cell) {
  uint64_t key, rest;
  asm volatile(
      "{ .reg .b128 word; ld.relaxed.gpu.global.b128 word, [%2]; mov.b128 {%0, %1}, word; }"
      : "=l"(key), "=l"(rest)
      : "l"(cell)
      : "memory");
  return {static_cast<int64_t>(key), static_cast<uint32_t>(rest),
          static_cast<uint32_t>(rest >> 32)};
}

__device__ inline void store_entry(IndexEntry* cell, IndexEntry entry) {
  asm volatile(
      "{ .reg .b128 word; mov.b128 word, {%1, %2}; st.relaxed.gpu.global.b128 [%0], word; }" ::"l"(
          cell),
      "l"(entry.key), "l"(uint64_t{entry.frequency} << 32 | entry.location)
      : "memory");
}

// Returns the location that a mark stands for in `epoch`.
__device__ inline uint32_t resolve_mark(const Change* change, uint32_t mark, Epoch epoch) {
  const uint2 sides = __ldcg(reinterpret_cast<const uint2*>(&change->before));
  return epoch.choose(mark, sides.x, sides.y);
}

// Converts a location in the host's index to a location on the GPU.
__device__ inline uint32_t from_host(const CacheView& view, uint32_t row, Epoch epoch) {
  if (is_mark(row)) row = resolve_mark(view.host_changes + (row - kFirstMark), row, epoch);
  return view.location_of_host_row(row);
}

__device__ inline bool holds(const IndexEntry& entry, int64_t key) {
  return entry.key == key && entry.location != kNowhere;
}

// A key whose load is in flight. Nothing waits for it before value(), so the load overlaps the
// reader's registration. Branching between a 32-bit load and a 64-bit one would wait at once.
class PendingKey {
 public:
  PendingKey() = default;
  __device__ PendingKey(const void* keys, bool are_int64, int64_t i) : is_int64_(are_int64) {
    const int32_t* words = static_cast<const int32_t*>(keys) + (i << are_int64);
    low_ = __ldg(words);
    high_ = __ldg(words + are_int64);
  }

  static __device__ PendingKey zero() {
    PendingKey key;
    key.low_ = key.high_ = key.is_int64_ = 0;
    return key;
  }

  __device__ int64_t value() const {
    return uint64_t{static_cast<uint32_t>(is_int64_ ? high_ : low_ >> 31)} << 32 |
           static_cast<uint32_t>(low_);
  }

 private:
  int32_t low_, high_;
  bool is_int64_;
};

// A probe whose load is in flight. Starting several before finishing any overlaps their latency.
struct Probe {
  int64_t key;
  IndexEntry* cell;
  IndexEntry entry;
};

// A warp's read-side critical section. No slot that it has seen is rewritten before leave().
// The whole warp calls every method together, and every warp that has work makes one Reader.
class Reader {
 public:
  // Registers the block's warps. `block` counts from the first block that uses this ticket.
  __device__ Reader(const CacheView& view, const LaunchTicket& ticket, uint32_t block)
      : view_(view), ticket_(ticket) {
    if (threadIdx.x == 0) {
      const uint32_t warps =
          block + 1 == ticket.blocks ? ticket.last_warps : blockDim.x / kWarpSize;
      const uint32_t step = block == 0 ? ticket.first_step : ticket.step;
      // The evictor exchanges this word after unlinking its victims. If we come first it waits for
      // us; if it comes first, the acquire makes us see the victims unlinked.
      unsigned long long entered;
      asm volatile("atom.acquire.gpu.global.add.u64 %0, [%1], %2;"
                   : "=l"(entered)
                   : "l"(&shard().entered), "l"(uint64_t{step} << 32 | warps * EpochWord::kOneWarp)
                   : "memory");
      uint32_t word = entered;
      if (unlikely(word & EpochWord::kAskGate)) {
        const uint32_t gate = atomicAdd(&view.readers->gates[ticket.gate], step);
        word = (word & ~EpochWord::kParity) | (gate & EpochWord::kParity);
      }
      block_epoch_word() = word;
    }
    __syncthreads();
    epoch_word_ = block_epoch_word();
  }

  __device__ Probe start(int64_t key) const {
    if (view_.keys_are_32_bit) key = signed_key32(key);
    IndexEntry* cell = view_.index.cell(key, lane_in_quad());
    return {key, cell, load_entry(cell)};
  }

  // Returns the row of the quad's key, or null if the key is absent or not `wanted`.
  __device__ const std::byte* finish(const Probe& probe, bool wanted) {
    const uint32_t location = locate<true>(probe, wanted, true);
    if (wanted) {
      // Lane 0 of a quad counts hits, lane 1 misses and lane 2 absent keys.
      const uint32_t outcome = location < view_.first_host ? 0 : location != kNowhere ? 1 : 2;
      tally_ += outcome == lane_in_quad();
    }
    return location == kNowhere ? nullptr : view_.row_at(location);
  }

  // The same as `start` and `finish`, but each lane has a key of its own. A key that is resolved
  // more than once should be `recorded` only once.
  __device__ const std::byte* find_for_each_lane(int64_t key, bool wanted, bool recorded) {
    if (view_.holds_every_home() && epoch().depth == 0) return find_at_home(key, wanted, recorded);
    if (view_.keys_are_32_bit) key = signed_key32(key);
    const uint32_t location =
        locate<false>(probe_round<false>(view_.index, key, 0, wanted), wanted, recorded);
    tally_each_lane(wanted && recorded, location < view_.first_host, location == kNowhere);
    return location == kNowhere ? nullptr : view_.row_at(location);
  }

  // Call only after using every value loaded from a row. Those loads have then completed, which is
  // all that the evictor needs; a release would also wait for the output stores.
  __device__ void leave() {
    __syncwarp();
    for (uint32_t step = kCellsPerKey; step < kWarpSize; step *= 2) {
      tally_ += __shfl_xor_sync(kWholeWarp, tally_, step);
    }
    const bool deregisters = lane_id() == 3;
    unsigned long long* counter = deregisters
                                      ? &shard().left[(block_epoch_word() & EpochWord::kPhase) != 0]
                                      : &shard().hits + lane_in_quad();
    const unsigned long long amount = deregisters ? EpochWord::kOneWarp : tally_;
    if (lane_id() < kCellsPerKey && amount > 0) {
      asm volatile("red.relaxed.gpu.global.add.u64 [%0], %1;" ::"l"(counter), "l"(amount)
                   : "memory");
    }
  }

 private:
  // The word that the block read when it registered, with its launch's epoch in it.
  static __device__ uint32_t& block_epoch_word() {
    __shared__ uint32_t word;
    return word;
  }

  __device__ Epoch epoch() const { return EpochWord::epoch(epoch_word_); }

  __device__ ReaderShard& shard() const {
    return view_.readers->shards[blockIdx.x % kShardsPerGate * kGates + ticket_.gate];
  }

  __device__ const std::byte* find_at_home(int64_t key, bool wanted, bool recorded) {
    const bool is_found = wanted && static_cast<uint64_t>(key) < view_.direct_rows;
    tally_each_lane(wanted && recorded, is_found, !is_found);
    return is_found ? view_.slot_at(key) : nullptr;
  }

  __device__ void tally_each_lane(bool counts, bool is_hit, bool is_absent) {
    const uint32_t all = __ballot_sync(kWholeWarp, counts);
    const uint32_t hits = __ballot_sync(kWholeWarp, is_hit);
    const uint32_t absent = __ballot_sync(kWholeWarp, is_absent);
    const uint32_t own = lane_id() == 0 ? hits : lane_id() == 1 ? ~(hits | absent) : absent;
    if (lane_id() < 3) tally_ += __popc(all & own);
  }

  // In the methods below, a quad shares a key if InQuads. Otherwise each lane has its own.

  // A lane of a quad reads one of the key's cells. A lane alone reads them all, and keeps the first
  // that holds the key.
  template <bool InQuads>
  static __device__ Probe probe_round(const IndexView& index, int64_t key, uint32_t round,
                                      bool wanted) {
    Probe probe{key, index.cell(key, InQuads ? lane_in_quad() : 0, round), {0, kNowhere, 0}};
    if (!wanted) return probe;
    probe.entry = load_entry(probe.cell);
    if constexpr (!InQuads) {
      IndexEntry others[kCellsPerKey];
#pragma unroll
      for (uint32_t i = 1; i < kCellsPerKey; ++i) others[i] = load_entry(index.cell(key, i, round));
#pragma unroll
      for (uint32_t i = 1; i < kCellsPerKey; ++i) {
        if (!holds(probe.entry, key)) probe = {key, index.cell(key, i, round), others[i]};
      }
    }
    return probe;
  }

  template <bool InQuads>
  static __device__ uint32_t matching_location(bool matches, uint32_t location) {
    if constexpr (InQuads) {
      const uint32_t leader = lane_id() - lane_in_quad();
      const uint32_t matching = __ballot_sync(kWholeWarp, matches) >> leader & 0xF;
      location = __shfl_sync(kWholeWarp, location, leader + __ffs(matching) - 1);
      matches = matching;
    }
    return matches ? location : kNowhere;
  }

  // Goes on from the first probe to the key's location in this epoch.
  template <bool InQuads>
  __device__ uint32_t locate(const Probe& probe, bool wanted, bool recorded) const {
    const bool matches = wanted && holds(probe.entry, probe.key);
    uint32_t location = matching_location<InQuads>(matches, probe.entry.location);
    if (matches && recorded && view_.counts_accesses) count_access(probe);
    if (unlikely(view_.index_is_partial | (epoch().depth > 0))) {
      location = probe_further<InQuads>(probe.key, location, wanted, recorded);
    }
    if (unlikely(is_mark(location))) {
      location = resolve_mark(view_.changes + (location - kFirstMark) / 2, location, epoch());
    }
    if (unlikely(view_.direct_rows > 0) && wanted) {
      location = or_home(location, probe.key, view_.direct_rows, view_.first_home);
    }
    return location;
  }

  __device__ void count_access(const Probe& probe) const {
    // Sample by the reader count, which unlike a kernel argument differs between graph replays.
    const uint32_t warp = epoch_word_ / EpochWord::kOneWarp + threadIdx.x / kWarpSize;
    const bool is_sampled = warp * 0x9E3779B1u >> 29 == quad_id();
    if (probe.entry.frequency < kSampledFrequency) {
      atomicAdd(&probe.cell->frequency, kFrequencyPerAccess);
    } else if (is_sampled && probe.entry.frequency < kMaxFrequency) {
      atomicAdd(&probe.cell->frequency, kFrequencyPerAccess * kKeysPerWarp);
    }
  }

  // Continues for keys that the first probe did not find: in the overflow area or, if the GPU's
  // index is partial, in the host's whole index.
  template <bool InQuads>
  __device__ uint32_t probe_further(int64_t key, uint32_t location, bool wanted,
                                    bool recorded) const {
    const bool on_host = view_.index_is_partial;
    const IndexView& index = on_host ? view_.host_index : view_.index;
    const bool is_direct = view_.direct_rows > 0;
    const bool leads = !InQuads || lane_in_quad() == 0;
    if (on_host && is_direct && wanted && recorded && location == kNowhere && leads &&
        view_.counts_accesses) {
      list_miss(key);
    }
#pragma unroll 1
    for (uint32_t round = on_host && !is_direct ? 0 : 1; round <= epoch().depth; ++round) {
      const bool missing = wanted && location == kNowhere;
      if (!__any_sync(kWholeWarp, missing)) break;
      Probe probe = probe_round<InQuads>(index, key, round, missing);
      const bool matches = holds(probe.entry, key);
      if (matches && recorded && view_.counts_accesses) {
        if (!on_host) count_access(probe);
        if (on_host && !is_direct) list_miss(key);
      }
      if (matches && on_host) {
        probe.entry.location = from_host(view_, probe.entry.location, epoch());
      }
      const uint32_t found = matching_location<InQuads>(matches, probe.entry.location);
      if (missing) location = found;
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
  const LaunchTicket& ticket_;
  uint32_t epoch_word_;
  uint32_t tally_ = 0;
};

// Broadcasts the row address that one quad holds to the whole warp.
__device__ inline const std::byte* row_of_quad(const std::byte* row, uint32_t quad) {
  return reinterpret_cast<const std::byte*>(
      __shfl_sync(kWholeWarp, reinterpret_cast<unsigned long long>(row), quad * kCellsPerKey));
}

}  // namespace hotrow
