#include "core/table/cache_plan.h"

#include <algorithm>
#include <cmath>

namespace hotrow {
namespace {

// A partial index has this many buckets for each cached row. The remaining entries count the
// uses of keys that are candidates for admission.
constexpr uint64_t kPartialBucketsPerRow = 2;
constexpr uint64_t kShortestList = 256, kLongestList = 32768;
constexpr uint64_t kMostStagingRows = 1 << 17;
// One item of each work list: a candidate's entry number, a missed key and a freed slot.
constexpr uint64_t kListItemBytes = 8 + 8 + 4;
// For each cache slot: the number of its host row, and an item in the free list.
constexpr uint64_t kSlotBytes = 4 + 4;

class Planner {
 public:
  Planner(const TableConfig& table, const TableShape& shape)
      : settings_(table.cache), shape_(shape) {}

  // Plans as if one process had the GPU's whole budget.
  CachePlan whole(uint64_t free_bytes) const {
    if (settings_.budget_bytes) return within(*settings_.budget_bytes);
    const uint64_t capacity =
        std::min<uint64_t>(shape_.rows, std::llround(settings_.fraction * shape_.table_rows));
    return choose(plan_for(capacity, false), plan_for(capacity, true), free_bytes);
  }

  // Returns the smallest plan if none fits.
  CachePlan within(uint64_t budget) const {
    return choose(largest_within(budget, false), largest_within(budget, true), budget);
  }

  CachePlan largest_within(uint64_t budget, bool index_on_host) const {
    const auto fits = [&](uint64_t rows) {
      return plan_for(rows, index_on_host).total_bytes() <= budget;
    };
    // A direct table's whole copy needs no index, and so can be smaller than a partial one.
    if (shape_.is_direct && fits(shape_.rows)) return plan_for(shape_.rows, index_on_host);
    return plan_for(largest_that(shape_.rows, fits), index_on_host);
  }

 private:
  CachePlan plan_for(uint64_t capacity, bool index_on_host) const {
    const uint64_t changes = shape_.max_changes();
    if (shape_.is_direct && capacity == shape_.rows) {
      return {capacity,
              false,
              shape_.buckets(),
              shape_.overflow_buckets(),
              kShortestList,
              0,
              changes,
              shape_.row_bytes,
              0,
              true};
    }
    // A direct table has no full index to copy, and its misses need none.
    index_on_host |= shape_.is_direct;
    return {capacity, index_on_host,
            index_on_host ? capacity * kPartialBucketsPerRow + 2 : shape_.buckets(),
            index_on_host ? 0 : shape_.overflow_buckets(),
            std::clamp(capacity / 8, kShortestList, kLongestList),
            std::min({capacity / 8, kMostStagingRows, changes}),
            // A partial index marks only cached entries, and may hold a key in several.
            index_on_host ? std::min(capacity, kCellsPerKey * changes) : changes, shape_.row_bytes};
  }

  // With the index on the host, a miss crosses PCIe twice. That is worthwhile only if the full
  // index does not fit on the GPU, or would halve the number of cached rows.
  CachePlan choose(const CachePlan& full, const CachePlan& partial, uint64_t room) const {
    if (settings_.index != IndexPlacement::kAuto) {
      return settings_.index == IndexPlacement::kHost ? partial : full;
    }
    const bool crowded = full.total_bytes() > room || full.capacity * 2 < partial.capacity;
    return crowded && partial.index_bytes() < full.index_bytes() ? partial : full;
  }

  const CacheSettings& settings_;
  const TableShape& shape_;
};

// Counts the rows in each GPU's partition. Partitions take their memory from replicated rows, so
// they are no larger than it takes to cover the table.
uint64_t count_warm_rows(const CacheSettings& settings, const TableShape& shape,
                         const CachePlan& whole) {
  const uint64_t others = settings.devices.size() - 1;
  if (settings.placement != Placement::kPartitioned || others == 0 || shape.is_tiered ||
      whole.index_on_host) {
    return 0;
  }
  return std::min<uint64_t>(whole.capacity * (1 - settings.replicated_share),
                            (shape.rows - whole.capacity + others - 1) / others);
}

}  // namespace

uint64_t CachePlan::index_bytes() const {
  return (buckets + overflow_buckets) * kBucketEntries * sizeof(IndexEntry);
}

uint64_t CachePlan::total_bytes() const {
  return managed_slots() * kSlotBytes + (capacity + staging_rows) * row_bytes + index_bytes() +
         changes * sizeof(Change) + list_length * kListItemBytes + kCacheFixedBytes;
}

CachePlan plan_cache(const TableConfig& table, const TableShape& shape, uint64_t free_bytes) {
  const CacheSettings& settings = table.cache;
  const Planner planner(table, shape);
  const CachePlan whole = planner.whole(free_bytes);
  const uint64_t budget = settings.budget_bytes.value_or(whole.total_bytes());
  CachePlan plan = settings.processes > 1 ? planner.within(budget / settings.processes) : whole;
  if (const uint64_t warm_rows = count_warm_rows(settings, shape, whole); warm_rows > 0) {
    // Only a full index can say where a warm row is.
    const uint64_t share = (budget - warm_rows * shape.row_bytes) / settings.processes;
    if (CachePlan split = planner.largest_within(share, false); split.total_bytes() <= share) {
      split.warm_rows = warm_rows;
      plan = split;
    }
  }
  if (settings.budget_bytes && plan.total_bytes() * settings.processes > budget) {
    fail("table '", table.name, "': found ", budget,
         " in gpucache_bytes_per_table, expected at least ",
         plan.total_bytes() * settings.processes,
         plan.index_on_host ? "" : " with the index on the GPU (see index_placement)");
  }
  const uint64_t slots =
      plan.capacity + plan.staging_rows + plan.warm_rows * settings.devices.size();
  if (shape.row_room() + slots >= kFirstMark) {
    fail("table '", table.name, "': found ", shape.row_room(), " rows and ", slots,
         " cache slots, expected fewer than ", kFirstMark, " together; lower gpucacheper");
  }
  return plan;
}

}  // namespace hotrow
