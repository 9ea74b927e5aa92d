#include "core/cache_plan.h"

#include <algorithm>
#include <cmath>

#include "core/index.h"

namespace hotrow {
namespace {

// A partial index has this many buckets for each cached row. The entries left over track the
// heat of keys that might deserve a place.
constexpr uint64_t kPartialBucketsPerRow = 2;
constexpr uint64_t kShortestList = 256, kLongestList = 32768;
// A candidate's entry number, a missed key and a freed slot.
constexpr uint64_t kListItemBytes = 8 + 8 + 4;

CachePlan plan_for(const TableConfig& table, uint64_t rows, uint64_t capacity, bool index_on_host) {
  return {capacity, index_on_host,
          index_on_host ? capacity * kPartialBucketsPerRow + 2 : buckets_for(rows),
          std::clamp(capacity / 8, kShortestList, kLongestList), table.format.bytes()};
}

CachePlan largest_within(const TableConfig& table, uint64_t rows, bool index_on_host) {
  const uint64_t budget = *table.cache.budget_bytes;
  uint64_t fits = 0, too_many = rows + 1;
  while (too_many - fits > 1) {
    const uint64_t middle = (fits + too_many) / 2;
    const bool within = plan_for(table, rows, middle, index_on_host).total_bytes() <= budget;
    (within ? fits : too_many) = middle;
  }
  return plan_for(table, rows, fits, index_on_host);
}

}  // namespace

uint64_t CachePlan::index_bytes() const { return buckets * kBucketEntries * sizeof(IndexEntry); }

uint64_t CachePlan::total_bytes() const {
  return capacity * row_bytes + index_bytes() + list_length * kListItemBytes + kCacheFixedBytes;
}

CachePlan plan_cache(const TableConfig& table, uint64_t rows, uint64_t free_bytes) {
  const CacheSettings& settings = table.cache;
  const auto plan_with = [&](bool index_on_host) {
    if (settings.budget_bytes) return largest_within(table, rows, index_on_host);
    return plan_for(table, rows, std::llround(settings.fraction * rows), index_on_host);
  };
  CachePlan plan = plan_with(settings.index == IndexPlacement::kHost);
  if (settings.index == IndexPlacement::kAuto) {
    // With the index on the host a miss crosses the bus twice, which pays only once the full index
    // would crowd out half of the rows.
    const CachePlan partial = plan_with(true);
    const bool crowded = plan.total_bytes() > settings.budget_bytes.value_or(free_bytes) ||
                         plan.capacity * 2 < partial.capacity;
    if (crowded && partial.index_bytes() < plan.index_bytes()) plan = partial;
  }
  if (settings.budget_bytes && plan.total_bytes() > *settings.budget_bytes) {
    fail("table '", table.name, "': found ", *settings.budget_bytes,
         " in gpucache_bytes_per_table, expected at least ", plan.total_bytes(),
         plan.index_on_host ? "" : " with the index on the GPU (see index_placement)");
  }
  if (rows + plan.capacity >= kNowhere) {
    fail("table '", table.name, "': found ", rows, " rows and ", plan.capacity,
         " cache slots, expected fewer than ", kNowhere, " together; lower gpucacheper");
  }
  return plan;
}

}  // namespace hotrow
