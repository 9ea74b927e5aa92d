// The key index: a cuckoo hash table of two-entry buckets, four fifths full, so 20 bytes a key.
// A key lives in one of its two buckets. A probe reads both at once, so every key, present or
// absent, costs one memory round trip. The GPU index has the same layout.
#pragma once

#include <cstdint>
#include <vector>

#include "core/error.h"

namespace hotrow {

// Marks an empty entry. No key is reserved, so every int64 can be stored.
constexpr uint32_t kNowhere = 0xFFFFFFFF;
constexpr uint32_t kBucketEntries = 2;
constexpr uint32_t kPlacesPerKey = 2 * kBucketEntries;

struct alignas(16) IndexEntry {
  int64_t key;
  uint32_t location;  // On the host, the row number. For the GPU, see CacheView.
  uint32_t heat;      // Used only on the GPU.
};

// HPS reads 32-bit keys as unsigned and TensorRT supplies them as signed. Both spellings name one
// row, which is stored under the signed one.
HOTROW_HOST_DEVICE inline int64_t signed_key32(int64_t key) {
  return key >> 32 == 0 ? static_cast<int32_t>(key) : key;
}

struct IndexView {
  IndexEntry* entries;
  uint64_t buckets;
  uint64_t seed;

  HOTROW_HOST_DEVICE uint64_t size() const { return buckets * kBucketEntries; }

  // One of the kPlacesPerKey entries that may hold `key`.
  HOTROW_HOST_DEVICE IndexEntry* place(int64_t key, uint32_t which) const {
    // The two buckets use different multipliers. With only different offsets, keys spaced by the
    // offset would form a chain, each one's second bucket being the next one's first.
    uint64_t hash = key ^ seed * 0x9E3779B97F4A7C15;
    hash = (hash ^ hash >> 32) * (which < kBucketEntries ? 0xBF58476D1CE4E5B9 : 0xD6E8FEB86659FD93);
    hash = (hash ^ hash >> 29) * 0x94D049BB133111EB;
#ifdef __CUDA_ARCH__
    const uint64_t bucket = __umul64hi(hash, buckets);
#else
    const uint64_t bucket = static_cast<__uint128_t>(hash) * buckets >> 64;
#endif
    return entries + bucket * kBucketEntries + which % kBucketEntries;
  }

  // The entry that holds `key`, or null. Not for an index that is being changed.
  HOTROW_HOST_DEVICE IndexEntry* find(int64_t key) const {
    IndexEntry* found = nullptr;
    for (uint32_t which = 0; which < kPlacesPerKey; ++which) {
      IndexEntry* entry = place(key, which);
      if ((entry->key == key) & (entry->location != kNowhere)) found = entry;
    }
    return found;
  }

  void prefetch(int64_t key) const {
    __builtin_prefetch(place(key, 0));
    __builtin_prefetch(place(key, kBucketEntries));
  }
};

inline uint64_t buckets_for(uint64_t keys) { return keys * 5 / (4 * kBucketEntries) + 2; }

// Fills an empty index. A repeated key keeps its last row.
class IndexBuilder {
 public:
  explicit IndexBuilder(IndexView index);

  // Rows are numbered in the order that their keys are added.
  void add(const int64_t* keys, uint64_t count);
  // False if the keys do not fit under this seed, which is rare beyond a few hundred keys.
  bool finish();
  uint64_t duplicates() const { return duplicates_; }

 private:
  bool try_insert(const IndexEntry& entry);

  IndexView index_;
  std::vector<IndexEntry> crowded_out_;
  uint32_t next_row_ = 0;
  uint64_t duplicates_ = 0;
};

}  // namespace hotrow
