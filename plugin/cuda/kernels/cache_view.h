// What kernels know of a cache. None of these pointers moves while the cache lives, so a captured
// graph stays valid. docs/cache.md explains the protocol.
#pragma once

#include <atomic>
#include <cstdint>

#include "core/config/row_format.h"
#include "core/table/index.h"

namespace hotrow {

// Moves a branch out of the way of the usual lookup's instructions.
HOTROW_HOST_DEVICE inline bool rarely(bool condition) { return __builtin_expect(condition, false); }

// Heat counts a key's recent lookups, in halves so that one sighting outlives one halving.
constexpr uint32_t kHeatPerSighting = 2;
// From here on one sighting in eight is counted, eightfold, to spare hot keys the atomics.
constexpr uint32_t kSampledHeat = 32;
constexpr uint32_t kMaxHeat = 255;

// What a block learns as it signs in: the low bits of its shard's `entered`.
struct Notice {
  static constexpr uint32_t kParity = 1, kEpochBits = 0xFF;
  static constexpr uint32_t kAskGate = 1 << 8;  // The epoch is changing: the gate has the parity.
  static constexpr uint32_t kPhase = 1 << 9;
  static constexpr uint32_t kOneWarp = 1 << 10;

  HOTROW_HOST_DEVICE static uint32_t of(Epoch epoch) { return epoch.depth << 1 | epoch.parity; }
  HOTROW_HOST_DEVICE static Epoch epoch(uint32_t word) {
    return {word & kParity, (word & kEpochBits) >> 1};
  }
};

// All the blocks of a launch must see one epoch, though they start at different times. So a launch
// has a gate, and each of its blocks an even step. The steps of a whole launch add up to zero, and
// an update changes a gate's parity, its low bit, only when the steps so far do.
constexpr uint32_t kGates = 16;
// A launch spreads over this many shards, so that its atomics do not queue on one address. Shard i
// belongs to gate i % kGates.
constexpr uint32_t kShardsPerGate = 32, kReaderShards = kGates * kShardsPerGate;

struct alignas(64) ReaderShard {
  // A Notice, plus the warps that have entered during its phase, plus their steps times 2^32.
  unsigned long long entered;
  unsigned long long left[2];  // By the phase that the warp entered in.
  unsigned long long hits, misses, absent;
};

// Keys that a partial index lacked. They are hints: a stale or lost one changes no answer.
struct MissList {
  int64_t* keys;
  uint32_t* count;
  uint32_t length;
};

struct ReaderState {
  ReaderShard shards[kReaderShards];
  uint32_t gates[kGates];
};

struct CacheView {
  // An entry's location counts through the cache's slots, the staging slots, the warm rows and the
  // host's rows, in that order.
  IndexView index;
  IndexView host_index;
  const Change* changes;       // By mark, less kFirstMark, halved.
  const Change* host_changes;  // By mark, less kFirstMark.
  std::byte* slots;
  const std::byte* const* warm_parts;  // One for each place, which take the rows in turn.
  const std::byte* host_rows;
  ReaderState* readers;
  MissList misses;
  RowFormat format;
  uint32_t row_bytes;
  uint32_t capacity, first_warm, first_host;
  uint32_t places;
  float default_value;
  bool index_is_partial;  // If so, only `host_index` can tell that a key is absent.
  bool counts_heat;
  bool keys_are_32_bit;

  HOTROW_HOST_DEVICE std::byte* slot_at(uint32_t slot) const {
    return slots + uint64_t{slot} * row_bytes;
  }

  HOTROW_HOST_DEVICE const std::byte* row_at(uint32_t location) const {
    if (const uint32_t warm = location - first_warm; rarely(warm < first_host - first_warm)) {
      return warm_parts[warm % places] + uint64_t{warm / places} * row_bytes;
    }
    return location < first_warm ? slot_at(location)
                                 : host_rows + uint64_t{location - first_host} * row_bytes;
  }

  HOTROW_HOST_DEVICE uint32_t location_of_host_row(uint32_t row) const {
    return row == kNowhere ? kNowhere : first_host + row;
  }
};

// How the blocks of one launch enter a cache.
struct Passage {
  uint32_t gate;
  uint32_t step, first_step;
  uint32_t blocks;
  uint32_t last_warps;  // Those of the last block that have work.

  // Launches take the gates in turn. Their steps are scattered, so two that share a gate cannot
  // cancel each other while both are under way.
  static Passage next(uint64_t warps, uint32_t warps_per_block) {
    static std::atomic<uint64_t> launches{0};
    const uint64_t number = launches.fetch_add(1, std::memory_order_relaxed);
    uint64_t hash = (number + 1) * 0x9E3779B97F4A7C15;
    hash = (hash ^ hash >> 32) * 0xD6E8FEB86659FD93;
    const uint32_t step = (hash >> 32 | 3) - 1;  // Twice an odd number.
    const uint64_t blocks = (warps + warps_per_block - 1) / warps_per_block;
    if (blocks > INT32_MAX) fail("found ", blocks, " blocks of keys, expected at most ", INT32_MAX);
    return {static_cast<uint32_t>(number % kGates), step,
            static_cast<uint32_t>(step * (1 - blocks)), static_cast<uint32_t>(blocks),
            static_cast<uint32_t>((warps - 1) % warps_per_block + 1)};
  }
};

}  // namespace hotrow
