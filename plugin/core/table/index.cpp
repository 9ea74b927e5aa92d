#include "core/table/index.h"

#include <algorithm>
#include <random>

namespace hotrow {
namespace {

constexpr uint64_t kMaxSeeds = 64;
constexpr int kMaxDisplacements = 2000;

}  // namespace

void clear_index(const IndexView& index) {
  std::fill_n(index.entries, index.size(), IndexEntry{0, kNowhere, 0});
}

IndexBuilder::IndexBuilder(IndexView index) : index_(index) { clear_index(index_); }

bool IndexBuilder::try_insert(const IndexEntry& entry) {
  if (IndexEntry* earlier = index_.find(entry.key)) {
    earlier->location = std::max(earlier->location, entry.location);
    ++duplicates_;
    return true;
  }
  // Trying both buckets' first entries before their second keeps the buckets evenly filled.
  for (const uint32_t which : {0, 2, 1, 3}) {
    IndexEntry* cell = index_.cell(entry.key, which);
    if (cell->location == kNowhere) {
      *cell = entry;
      return true;
    }
  }
  return false;
}

void IndexBuilder::add(const int64_t* keys, uint64_t count) {
  for (uint64_t i = 0; i < count; ++i) {
    if (i + kPrefetchDistance < count) index_.prefetch(keys[i + kPrefetchDistance]);
    const IndexEntry entry{keys[i], next_row_++, 0};
    if (!try_insert(entry)) unplaced_.push_back(entry);
  }
}

bool IndexBuilder::finish() {
  // Cuckoo insertion, breadth first: each pass does one displacement for every unplaced key. The
  // steps of a pass are independent, unlike those of one key's chain, so they can be prefetched.
  std::minstd_rand random;
  for (int pass = 0; pass < kMaxDisplacements && !unplaced_.empty(); ++pass) {
    uint64_t still_unplaced = 0;
    for (uint64_t i = 0; i < unplaced_.size(); ++i) {
      if (i + kPrefetchDistance < unplaced_.size()) {
        index_.prefetch(unplaced_[i + kPrefetchDistance].key);
      }
      IndexEntry entry = unplaced_[i];
      if (try_insert(entry)) continue;
      std::swap(entry, *index_.cell(entry.key, (random() >> 8) % kCellsPerKey));
      unplaced_[still_unplaced++] = entry;
    }
    unplaced_.resize(still_unplaced);
  }
  return unplaced_.empty();
}

uint64_t build_index(IndexView& index, const std::function<void(IndexBuilder&)>& add_keys) {
  for (index.seed = 0; index.seed < kMaxSeeds; ++index.seed) {
    IndexBuilder builder(index);
    add_keys(builder);
    if (builder.finish()) return builder.duplicates();
  }
  fail("a table's keys collide under each of ", kMaxSeeds, " hash seeds");
}

LocalIndex::LocalIndex(const std::vector<int64_t>& keys)
    : entries_(buckets_for(keys.size()) * kBucketEntries),
      view_{entries_.data(), buckets_for(keys.size()), 0, 0} {
  build_index(view_, [&](IndexBuilder& builder) { builder.add(keys.data(), keys.size()); });
}

}  // namespace hotrow
