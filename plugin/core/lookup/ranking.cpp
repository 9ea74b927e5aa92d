#include "core/lookup/ranking.h"

namespace hotrow {

std::vector<RankedRow> rank_rows(const HostTable& table, const Snapshot& snapshot,
                                 const std::vector<int64_t>& preferred, uint64_t count,
                                 bool fill_up) {
  const HostIndex index = table.memory().index();
  std::vector<bool> chosen(table.shape().row_room());
  std::vector<RankedRow> ranked;
  const auto choose = [&](const RankedRow& row) {
    if (row.row == kNowhere || chosen[row.row] || ranked.size() == count) return;
    chosen[row.row] = true;
    ranked.push_back(row);
  };
  const auto as_ranked = [&](const IndexEntry& entry, uint32_t row) {
    return RankedRow{entry.key, uint64_t(&entry - index.entries), row};
  };
  for (uint64_t i = 0; i < preferred.size() && ranked.size() < count; ++i) {
    if (i + kPrefetchDistance < preferred.size()) index.prefetch(preferred[i + kPrefetchDistance]);
    const int64_t key = index_key(preferred[i], table.keys_are_32_bit());
    const HostIndex::Found found = index.locate(key, snapshot.epoch());
    choose(found.entry ? as_ranked(*found.entry, found.row) : RankedRow{key, 0, found.row});
  }
  if (!fill_up || ranked.size() == count) return ranked;
  if (index.direct_rows > 0) {
    for (int64_t key = 0; uint64_t(key) < index.direct_rows && ranked.size() < count; ++key) {
      choose({key, 0, index.locate(key, snapshot.epoch()).row});
    }
    return ranked;
  }

  std::vector<RankedRow> leading(count, {0, 0, kNowhere});
  index.for_each(snapshot.epoch(), [&](const IndexEntry& entry, uint32_t row) {
    if (row < count) leading[row] = as_ranked(entry, row);
  });
  for (const RankedRow& row : leading) choose(row);
  // Updates and repeated keys leave gaps among the leading rows.
  if (ranked.size() < count) {
    index.for_each(snapshot.epoch(),
                   [&](const IndexEntry& entry, uint32_t row) { choose(as_ranked(entry, row)); });
  }
  return ranked;
}

}  // namespace hotrow
