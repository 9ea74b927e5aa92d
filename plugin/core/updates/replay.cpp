#include "core/updates/replay.h"

#include "core/config/config.h"
#include "core/table/index.h"

namespace hotrow {
namespace {

std::vector<bool> find_last_occurrences(const std::vector<int64_t>& keys) {
  const LocalIndex last_positions(keys);
  const IndexView& index = last_positions.view();
  std::vector<bool> is_last(keys.size());
  for (uint64_t i = 0; i < index.size(); ++i) {
    if (index.entries[i].location != kNowhere) is_last[index.entries[i].location] = true;
  }
  return is_last;
}

}  // namespace

NetChange replay(const UpdateLog& log, const std::vector<LogRecord>& records,
                 bool keys_are_32_bit) {
  std::vector<int64_t> changed;
  for (const LogRecord& record : records) {
    const Delta delta = log.read(record);
    for (const int64_t key : delta.deleted) changed.push_back(index_key(key, keys_are_32_bit));
    for (const int64_t key : delta.keys) changed.push_back(index_key(key, keys_are_32_bit));
  }
  if (changed.size() > kMaxRows) {
    fail(log.file().path(), ": more than ", kMaxRows, " changes cannot be replayed at once. ",
         "Merge the older ones first, with hotrow update --compact --keep N");
  }
  const std::vector<bool> is_last = find_last_occurrences(changed);
  NetChange net;
  uint64_t position = 0;
  for (const LogRecord& record : records) {
    for (uint64_t i = 0; i < record.deletes; ++i, ++position) {
      if (is_last[position]) net.deleted.push_back(changed[position]);
    }
    for (uint64_t i = 0; i < record.upserts; ++i, ++position) {
      if (!is_last[position]) continue;
      net.keys.push_back(changed[position]);
      net.row_offsets.push_back(record.rows_offset() + i * log.row_bytes());
    }
  }
  return net;
}

}  // namespace hotrow
