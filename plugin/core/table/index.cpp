#include "core/table/index.h"

#include <algorithm>
#include <random>

namespace hotrow {
namespace {

constexpr uint64_t kMaxSeeds = 64;
constexpr int kMaxDisplacements = 2000;

}  // namespace

IndexBuilder::IndexBuilder(IndexView index) : index_(index) {
  std::fill_n(index_.entries, index_.size(), IndexEntry{0, kNowhere, 0});
}

bool IndexBuilder::try_insert(const IndexEntry& entry) {
  if (IndexEntry* earlier = index_.find(entry.key)) {
    earlier->location = std::max(earlier->location, entry.location);
    ++duplicates_;
    return true;
  }
  // Trying both buckets' first entries before their second keeps the buckets evenly filled.
  for (const uint32_t which : {0, 2, 1, 3}) {
    IndexEntry* place = index_.place(entry.key, which);
    if (place->location == kNowhere) {
      *place = entry;
      return true;
    }
  }
  return false;
}

void IndexBuilder::add(const int64_t* keys, uint64_t count) {
  for (uint64_t i = 0; i < count; ++i) {
    if (i + kPrefetchDistance < count) index_.prefetch(keys[i + kPrefetchDistance]);
    const IndexEntry entry{keys[i], next_row_++, 0};
    if (!try_insert(entry)) crowded_out_.push_back(entry);
  }
}

bool IndexBuilder::finish() {
  // Each pass moves every homeless key one step. Unlike following one key's chain to its end, the
  // steps of a pass are independent, so their memory reads can be prefetched.
  std::minstd_rand random;
  for (int pass = 0; pass < kMaxDisplacements && !crowded_out_.empty(); ++pass) {
    uint64_t homeless = 0;
    for (uint64_t i = 0; i < crowded_out_.size(); ++i) {
      if (i + kPrefetchDistance < crowded_out_.size()) {
        index_.prefetch(crowded_out_[i + kPrefetchDistance].key);
      }
      IndexEntry entry = crowded_out_[i];
      if (try_insert(entry)) continue;
      std::swap(entry, *index_.place(entry.key, (random() >> 8) % kPlacesPerKey));
      crowded_out_[homeless++] = entry;
    }
    crowded_out_.resize(homeless);
  }
  return crowded_out_.empty();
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
