// The key index: a bucketised cuckoo hash table. Buckets have two entries and the load factor is
// 0.8, so a key takes 20 bytes. A key is in one of two buckets, and a probe reads both at once, so
// a hit and a miss each cost one memory round trip. The GPU index has the same layout.
//
// Entries never move once readers can see them, so an update cannot displace other keys. If both
// buckets of a new key are full, it goes to the overflow area. That is probed in further rounds,
// each with another hash.
#pragma once

#include <cstdint>
#include <functional>
#include <vector>

#include "core/base/error.h"

namespace hotrow {

// The location of an empty entry. No key is reserved, so every int64 can be stored.
constexpr uint32_t kNowhere = 0xFFFFFFFF;
// An update changes at most this many keys. While it is in progress, their entries hold a mark in
// place of a location: a number from kFirstMark up that refers to a Change.
constexpr uint32_t kMaxChanges = 1 << 24;
constexpr uint32_t kFirstMark = kNowhere - 2 * kMaxChanges;
// A tombstone: the location of a deleted key that would otherwise read its home row (direct.h).
constexpr uint32_t kDeleted = kFirstMark - 1;
constexpr uint32_t kMaxRounds = 32;
constexpr uint32_t kBucketEntries = 2;
constexpr uint32_t kCellsPerKey = 2 * kBucketEntries;

struct alignas(16) IndexEntry {
  int64_t key;
  uint32_t location;   // On the host this is the row number. For the GPU, see CacheView.
  uint32_t frequency;  // The GPU's LFU counter. On the host it is scratch for the writer.
};

inline bool fits_32_bits(int64_t key) { return key >= INT32_MIN && key <= int64_t{UINT32_MAX}; }

// HPS reads 32-bit keys as unsigned and TensorRT supplies them as signed. Both forms refer to
// the same row, which is stored under the signed one.
HOTROW_HOST_DEVICE inline int64_t signed_key32(int64_t key) {
  return key >> 32 == 0 ? static_cast<int32_t>(key) : key;
}

// Converts a caller's key to the form in which the index stores it.
inline int64_t index_key(int64_t key, bool keys_are_32_bit) {
  return keys_are_32_bit ? signed_key32(key) : key;
}

// What an update does to one entry. `before` is kNowhere for an insertion, `after` for a deletion.
struct alignas(16) Change {
  uint64_t entry;
  uint32_t before, after;
};

// The state of a table that one reader sees. Readers are at most one generation apart (epochs.h),
// so the generation's parity tells whether a reader is before or after a change.
struct Epoch {
  uint32_t parity;
  uint32_t depth;  // The last probe round in which any key is stored.

  // The mark for change `number` of the update that leads to this epoch.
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

HOTROW_HOST_DEVICE inline bool is_row(uint32_t location) { return location < kDeleted; }

struct IndexView {
  IndexEntry* entries;
  uint64_t buckets;
  uint64_t overflow_buckets;
  uint64_t seed;

  HOTROW_HOST_DEVICE uint64_t size() const { return (buckets + overflow_buckets) * kBucketEntries; }

  // Returns one of the key's cells: the entries that may hold it in this round. Round 0 is the main
  // index, and later rounds are in the overflow area.
  HOTROW_HOST_DEVICE IndexEntry* cell(int64_t key, uint32_t which, uint32_t round = 0) const {
    // The two buckets use different multipliers. With only different offsets, keys spaced by the
    // offset would form a chain, each one's second bucket being the next one's first.
    uint64_t hash = key ^ (seed + round) * 0x9E3779B97F4A7C15;
    hash = (hash ^ hash >> 32) * (which < kBucketEntries ? 0xBF58476D1CE4E5B9 : 0xD6E8FEB86659FD93);
    hash = (hash ^ hash >> 29) * 0x94D049BB133111EB;
    const uint64_t range = round == 0 ? buckets : overflow_buckets;
#ifdef __CUDA_ARCH__
    const uint64_t bucket = __umul64hi(hash, range);
#else
    const uint64_t bucket = static_cast<__uint128_t>(hash) * range >> 64;
#endif
    return entries + (bucket + (round == 0 ? 0 : buckets)) * kBucketEntries +
           which % kBucketEntries;
  }

  // Returns the entry of `key` in the rounds up to `depth`, or null. It is not safe while another
  // thread writes, so readers use HostIndex::locate.
  IndexEntry* find(int64_t key, uint32_t depth = 0) const {
    IndexEntry* found = nullptr;
    for (uint32_t round = 0; round <= depth && !found; ++round) {
      for (uint32_t which = 0; which < kCellsPerKey; ++which) {
        IndexEntry* entry = cell(key, which, round);
        if ((entry->key == key) & (entry->location != kNowhere)) found = entry;
      }
    }
    return found;
  }

  void prefetch(int64_t key) const {
    __builtin_prefetch(cell(key, 0));
    __builtin_prefetch(cell(key, kBucketEntries));
    asm volatile("");  // GCC drops calls to a function that does nothing but prefetch.
  }
};

// How many keys ahead a loop over keys should prefetch.
constexpr uint64_t kPrefetchDistance = 16;

inline uint64_t buckets_for(uint64_t keys) { return keys * 5 / (4 * kBucketEntries) + 2; }

void clear_index(const IndexView& index);

// Clears an index and fills it. A repeated key keeps its last row.
class IndexBuilder {
 public:
  explicit IndexBuilder(IndexView index);

  // Rows are numbered in the order that their keys are added.
  void add(const int64_t* keys, uint64_t count);
  // Returns false if the keys do not fit with this seed, which is rare above a few hundred keys.
  bool finish();
  uint64_t duplicates() const { return duplicates_; }

 private:
  bool try_insert(const IndexEntry& entry);

  IndexView index_;
  std::vector<IndexEntry> unplaced_;
  uint32_t next_row_ = 0;
  uint64_t duplicates_ = 0;
};

// An index that owns its memory, for temporary use.
class LocalIndex {
 public:
  // Each key's location is its last position in `keys`.
  explicit LocalIndex(const std::vector<int64_t>& keys);
  LocalIndex(const LocalIndex&) = delete;
  LocalIndex& operator=(const LocalIndex&) = delete;

  const IndexView& view() const { return view_; }

 private:
  std::vector<IndexEntry> entries_;
  IndexView view_;
};

// Fills an index by calling `add_keys`, again with a new seed each time that the keys do not fit.
// Returns how many keys were duplicates.
uint64_t build_index(IndexView& index, const std::function<void(IndexBuilder&)>& add_keys);

}  // namespace hotrow
