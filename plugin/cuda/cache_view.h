// What kernels know of a cache. None of these pointers moves while the cache lives, so a captured
// graph stays valid. docs/cache.md explains the protocol.
#pragma once

#include <cstdint>

#include "core/index.h"
#include "core/row_format.h"

namespace hotrow {

// Heat counts a key's recent lookups, in halves so that one sighting outlives one halving.
constexpr uint32_t kHeatPerSighting = 2;
// From here on one sighting in eight is counted, eightfold, to spare hot keys the atomics.
constexpr uint32_t kSampledHeat = 32;
constexpr uint32_t kMaxHeat = 255;

// Warps spread over this many shards so that their atomics do not queue on one address.
constexpr uint32_t kReaderShards = 128;
constexpr int kPhaseBit = 63;

struct alignas(128) ReaderShard {
  // The current phase in kPhaseBit, and below it the warps that have entered during that phase.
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

struct CacheView {
  // An entry's location is a cache slot if below `capacity`, and else `capacity` plus a host row.
  IndexView index;
  IndexView host_index;
  std::byte* slots;
  const std::byte* host_rows;
  ReaderShard* shards;
  MissList misses;
  RowFormat format;
  uint32_t row_bytes;
  uint32_t capacity;
  float default_value;
  bool index_is_partial;  // If so, only `host_index` can tell that a key is absent.
  bool counts_heat;
  bool keys_are_32_bit;

  HOTROW_HOST_DEVICE const std::byte* row_at(uint32_t location) const {
    return location < capacity ? slots + uint64_t{location} * row_bytes
                               : host_rows + uint64_t{location - capacity} * row_bytes;
  }
};

}  // namespace hotrow
