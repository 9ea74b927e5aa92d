// The key index: a cuckoo hash table of two-entry buckets, four fifths full, so 20 bytes a key.
// A key lives in one of its two buckets. A probe reads both at once, so every key, present or
// absent, costs one memory round trip. The GPU index has the same layout.
//
// Entries never move once readers can see them. So a key that an update adds, and whose places are
// taken, goes to the annex: further buckets, which each later round of a probe hashes afresh.
#pragma once

#include <cstdint>
#include <functional>
#include <vector>

#include "core/base/error.h"

namespace hotrow {

// Marks an empty entry. No key is reserved, so every int64 can be stored.
constexpr uint32_t kNowhere = 0xFFFFFFFF;
// An update changes at most this many keys. While it does, their entries hold a mark, from
// kFirstMark up, in place of a location.
constexpr uint32_t kMaxChanges = 1 << 24;
constexpr uint32_t kFirstMark = kNowhere - 2 * kMaxChanges;
constexpr uint32_t kMaxRounds = 32;
constexpr uint32_t kBucketEntries = 2;
constexpr uint32_t kPlacesPerKey = 2 * kBucketEntries;

struct alignas(16) IndexEntry {
  int64_t key;
  uint32_t location;  // On the host, the row number. For the GPU, see CacheView.
  uint32_t heat;      // On the host, the writer's scratch.
};

inline bool fits_32_bits(int64_t key) { return key >= INT32_MIN && key <= int64_t{UINT32_MAX}; }

// HPS reads 32-bit keys as unsigned and TensorRT supplies them as signed. Both spellings name one
// row, which is stored under the signed one.
HOTROW_HOST_DEVICE inline int64_t signed_key32(int64_t key) {
  return key >> 32 == 0 ? static_cast<int32_t>(key) : key;
}

inline int64_t index_key(int64_t key, bool keys_are_32_bit) {
  return keys_are_32_bit ? signed_key32(key) : key;
}

// What an update does to one entry. A location of kNowhere makes it an insertion or a deletion.
struct alignas(16) Change {
  uint64_t entry;
  uint32_t before, after;
};

// The state of a table that one reader sees. Updates count generations, and readers are never more
// than one apart, so the generation's parity tells which side of a change a reader is on.
struct Epoch {
  uint32_t parity;
  uint32_t depth;  // The last round that any key needs.

  // Of change `number` in the update that leads to this epoch.
  HOTROW_HOST_DEVICE uint32_t mark(uint32_t number) const {
    return kFirstMark + 2 * number + parity;
  }

  HOTROW_HOST_DEVICE uint32_t choose(uint32_t mark, uint32_t before, uint32_t after) const {
    return (mark - kFirstMark) % 2 == parity ? after : before;
  }
};

HOTROW_HOST_DEVICE inline bool is_mark(uint32_t location) {
  return location - kFirstMark < 2 * kMaxChanges;
}

struct IndexView {
  IndexEntry* entries;
  uint64_t buckets;
  uint64_t annex_buckets;
  uint64_t seed;

  HOTROW_HOST_DEVICE uint64_t size() const { return (buckets + annex_buckets) * kBucketEntries; }

  // One of the kPlacesPerKey entries that may hold `key` in this round. Round 0 is the main index.
  HOTROW_HOST_DEVICE IndexEntry* place(int64_t key, uint32_t which, uint32_t round = 0) const {
    // The two buckets use different multipliers. With only different offsets, keys spaced by the
    // offset would form a chain, each one's second bucket being the next one's first.
    uint64_t hash = key ^ (seed + round) * 0x9E3779B97F4A7C15;
    hash = (hash ^ hash >> 32) * (which < kBucketEntries ? 0xBF58476D1CE4E5B9 : 0xD6E8FEB86659FD93);
    hash = (hash ^ hash >> 29) * 0x94D049BB133111EB;
    const uint64_t range = round == 0 ? buckets : annex_buckets;
#ifdef __CUDA_ARCH__
    const uint64_t bucket = __umul64hi(hash, range);
#else
    const uint64_t bucket = static_cast<__uint128_t>(hash) * range >> 64;
#endif
    return entries + (bucket + (round == 0 ? 0 : buckets)) * kBucketEntries +
           which % kBucketEntries;
  }

  // The entry that holds `key` in the rounds up to `depth`, or null. Not beside a writer.
  IndexEntry* find(int64_t key, uint32_t depth = 0) const {
    IndexEntry* found = nullptr;
    for (uint32_t round = 0; round <= depth && !found; ++round) {
      for (uint32_t which = 0; which < kPlacesPerKey; ++which) {
        IndexEntry* entry = place(key, which, round);
        if ((entry->key == key) & (entry->location != kNowhere)) found = entry;
      }
    }
    return found;
  }

  void prefetch(int64_t key) const {
    __builtin_prefetch(place(key, 0));
    __builtin_prefetch(place(key, kBucketEntries));
    asm volatile("");  // GCC drops calls to a function that does nothing but prefetch.
  }
};

// How many keys ahead a loop over keys should prefetch.
constexpr uint64_t kPrefetchDistance = 16;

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

// An index with memory of its own.
class LocalIndex {
 public:
  // Key i gets location i.
  explicit LocalIndex(const std::vector<int64_t>& keys);
  LocalIndex(const LocalIndex&) = delete;
  LocalIndex& operator=(const LocalIndex&) = delete;

  const IndexView& view() const { return view_; }

 private:
  std::vector<IndexEntry> entries_;
  IndexView view_;
};

// Gives an index all its keys, by `add_keys(builder)`, under one seed after another until they fit.
// Returns how many keys repeated.
uint64_t build_index(IndexView& index, const std::function<void(IndexBuilder&)>& add_keys);

}  // namespace hotrow
