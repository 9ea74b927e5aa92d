#include "core/table/table_shape.h"

#include <algorithm>

#include "core/table/table_memory.h"

namespace hotrow {
namespace {

// By default a table has one spare row for every kSpareRatio rows. A smaller table gets enough for
// a usual update, but no more than twice its own rows plus kFewestSpareRows.
constexpr uint64_t kSpareRatio = 32, kUsualUpdate = 1 << 17, kFewestSpareRows = 4096;
constexpr uint64_t kDefaultTierBytes = 1 << 30;

TableShape shape_with_rows(const TableConfig& config, uint64_t table_rows, uint64_t rows) {
  const uint64_t spare_rows =
      config.is_tiered()
          ? std::min(kUsualUpdate, rows / 8 + 1)
          : std::max(rows / kSpareRatio, std::min(kUsualUpdate, 2 * rows + kFewestSpareRows));
  return {table_rows > 0 ? table_rows : rows, rows, config.spare_rows.value_or(spare_rows),
          config.format.bytes(), config.is_tiered()};
}

TableShape shape_tier(const TableConfig& config, uint64_t table_rows) {
  const TierSettings& tier = config.tier;
  const uint64_t most =
      std::min(table_rows > 0 ? table_rows : kMaxRows, tier.row_limit.value_or(kMaxRows));
  if (tier.row_limit && most < kMaxRows && !tier.budget_bytes) {
    return shape_with_rows(config, table_rows, most);
  }
  const uint64_t budget = tier.budget_bytes.value_or(kDefaultTierBytes);
  const uint64_t rows = largest_that(most, [&](uint64_t rows) {
    return shape_with_rows(config, table_rows, rows).bytes() <= budget;
  });
  if (rows == 0) {
    fail("table '", config.name, "': found ", budget,
         " in host_cache_bytes_per_table, expected at least ",
         shape_with_rows(config, table_rows, 1).bytes());
  }
  return shape_with_rows(config, table_rows, rows);
}

}  // namespace

uint64_t TableShape::miss_slots() const {
  return is_tiered ? std::clamp<uint64_t>(rows / 8, 4096, 1 << 19) : 0;
}

uint64_t TableShape::changes_offset() const {
  return Segment::kAlignment + Segment::align(index_bytes());
}

uint64_t TableShape::misses_offset() const {
  return changes_offset() + 2 * max_changes() * sizeof(Change);
}

uint64_t TableShape::uses_offset() const { return misses_offset() + miss_slots() * sizeof(Miss); }

uint64_t TableShape::rows_offset() const {
  return Segment::align(uses_offset() + (is_tiered ? entries() * sizeof(uint32_t) : 0));
}

uint64_t TableShape::bytes() const {
  return rows_offset() + Segment::align(row_room() * row_bytes);
}

bool allows_direct_addressing(const TableConfig& config) {
  // Only a full index can say where a partitioned table's warm rows are.
  return !config.is_tiered() && config.cache.index != IndexPlacement::kGpu &&
         config.cache.placement != Placement::kPartitioned;
}

TableShape shape_table(const TableConfig& config, uint64_t table_rows, bool keys_count_up) {
  TableShape shape = config.is_tiered() ? shape_tier(config, table_rows)
                                        : shape_with_rows(config, table_rows, table_rows);
  // A 32-bit key from 2^31 on is stored as a negative one.
  shape.is_direct = keys_count_up && allows_direct_addressing(config) &&
                    table_rows >= kFewestDirectRows && table_rows <= INT32_MAX;
  if (shape.row_room() >= kFirstMark) {
    fail("table '", config.name, "': found ", shape.rows, " rows and ", shape.spare_rows,
         " spare ones, expected fewer than ", kFirstMark, " together; lower spare_rows_per_table");
  }
  return shape;
}

}  // namespace hotrow
