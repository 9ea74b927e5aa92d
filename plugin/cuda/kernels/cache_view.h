// What kernels know about a cache, and the protocol that lets it change while they run. None of
// these pointers moves while the cache exists, so a captured CUDA graph stays valid.
//
// Epoch-based reclamation on the GPU
// Invariant: a cache slot is not overwritten while any warp that could have found it is running.
// Why it holds: each block registers its warps with one atomic add on a ReaderShard before it reads
// the index, and each warp deregisters after its last row load. The writer first unlinks a slot.
// It then exchanges each shard's word for one of the other phase, and waits for the old phase's
// warps. The add and the exchange are on the same word, so one of them comes first: either the
// warp is waited for, or it sees the slot unlinked. Readers never wait.
//
// Launch gates
// Invariant: all blocks of one launch see the same epoch, although they start at different times
// and a replayed graph has no argument that could carry one.
// Why it holds: a launch uses one gate, a word whose lowest bit is the epoch's parity. Each block
// adds an even step, and the steps of a whole launch sum to zero modulo 2^32. The writer flips the
// parity by compare-and-swap only while the sum is zero, which is between launches. Usually the
// steps are added to the shard, with the registration, so a lookup needs no second atomic. During
// a switch the writer moves them to the gate and sets kAskGate, and blocks use the gate directly.
#pragma once

#include <atomic>
#include <cstdint>

#include "core/config/row_format.h"
#include "core/table/direct.h"

namespace hotrow {

// A branch hint, which keeps rare cases out of the usual lookup's instruction stream.
HOTROW_HOST_DEVICE inline bool unlikely(bool condition) {
  return __builtin_expect(condition, false);
}

// An entry's frequency counts its key's recent accesses. Each adds 2, so that it survives a
// halving.
constexpr uint32_t kFrequencyPerAccess = 2;
// From this frequency on, one access in eight is counted, as eight. That saves atomics on hot keys.
constexpr uint32_t kSampledFrequency = 32;
constexpr uint32_t kMaxFrequency = 255;

// What a block learns when it registers as a reader: the low bits of its shard's `entered`.
struct EpochWord {
  static constexpr uint32_t kParity = 1, kEpochBits = 0xFF;
  static constexpr uint32_t kAskGate = 1 << 8;  // The epoch is changing, so ask the gate for it.
  static constexpr uint32_t kPhase = 1 << 9;
  static constexpr uint32_t kOneWarp = 1 << 10;

  HOTROW_HOST_DEVICE static uint32_t of(Epoch epoch) { return epoch.depth << 1 | epoch.parity; }
  HOTROW_HOST_DEVICE static Epoch epoch(uint32_t word) {
    return {word & kParity, (word & kEpochBits) >> 1};
  }
};

constexpr uint32_t kGates = 16;
// A launch spreads over this many shards, so that its atomics do not contend for one address. Shard
// i belongs to gate i % kGates.
constexpr uint32_t kShardsPerGate = 32, kReaderShards = kGates * kShardsPerGate;

struct alignas(64) ReaderShard {
  // An EpochWord, plus kOneWarp for each warp that registered in its phase, plus their steps << 32.
  unsigned long long entered;
  unsigned long long left[2];  // The warps that have deregistered, by their phase.
  unsigned long long hits, misses, absent;
};

// Keys that were not in a partial index. They are only hints for admission, so may be stale or
// lost.
struct MissList {
  int64_t* keys;
  uint32_t* count;
  uint32_t length;
};

struct ReaderState {
  ReaderShard shards[kReaderShards];
  uint32_t gates[kGates];
  // A sequence lock: it rises as an update begins and as it ends, and so is odd during one.
  uint32_t update_sequence;
};

struct CacheView {
  // An entry's location counts through the cache's slots, the staging slots, the warm rows and the
  // host's rows, in that order.
  IndexView index;
  IndexView host_index;
  const Change* changes;       // Indexed by (mark - kFirstMark) / 2.
  const Change* host_changes;  // Indexed by mark - kFirstMark.
  std::byte* slots;
  const std::byte* const* warm_parts;  // One for each partition. Rows are dealt round-robin.
  const std::byte* host_rows;
  ReaderState* readers;
  MissList misses;
  RowFormat format;
  uint32_t row_bytes;
  uint32_t capacity, first_warm, first_host;
  uint32_t partitions;
  // For a directly addressed table (direct.h): its number of home rows, and where they start. That
  // is either on the host, beside a partial index, or in the slots, if they hold every row.
  uint32_t direct_rows, first_home;
  float default_value;
  bool index_is_partial;  // If so, only `host_index` can tell that a key is absent.
  bool counts_accesses;
  bool keys_are_32_bit;

  HOTROW_HOST_DEVICE bool holds_every_home() const { return direct_rows > 0 && !index_is_partial; }

  HOTROW_HOST_DEVICE std::byte* slot_at(uint32_t slot) const {
    return slots + uint64_t{slot} * row_bytes;
  }

  HOTROW_HOST_DEVICE const std::byte* row_at(uint32_t location) const {
    if (const uint32_t warm = location - first_warm; unlikely(warm < first_host - first_warm)) {
      return warm_parts[warm % partitions] + uint64_t{warm / partitions} * row_bytes;
    }
    return location < first_warm ? slot_at(location)
                                 : host_rows + uint64_t{location - first_host} * row_bytes;
  }

  HOTROW_HOST_DEVICE uint32_t location_of_host_row(uint32_t row) const {
    return is_row(row) ? first_host + row : row;
  }
};

// The gate and the steps with which the blocks of one launch register as readers.
struct LaunchTicket {
  uint32_t gate;
  uint32_t step, first_step;
  uint32_t blocks;
  uint32_t last_warps;  // The number of warps in the last block that have work.

  // Launches take the gates in turn. Their steps are pseudo-random, so the partial sums of two
  // launches that share a gate are very unlikely to cancel.
  static LaunchTicket next(uint64_t warps, uint32_t warps_per_block) {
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
