// Host memory as a cache of a table that lives in Redis or RocksDB. Rows enter and leave it as
// updates do, so the GPU caches above it follow by themselves.
#pragma once

#include <chrono>

#include "core/tiers/store_client.h"
#include "core/updates/table_writer.h"

namespace hotrow {

// What lookups tell the tier. Any thread of any process may call these.
void note_use(const TableMemory& memory, OverflowPolicy policy, const IndexEntry* entry);
void note_miss(const TableMemory& memory, int64_t key);

// Runs on the writer's thread.
class HostTier {
 public:
  HostTier(const TableConfig& config, TableMemory memory, const Epochs& epochs, TableWriter& writer,
           StoreClient& store);

  // One step of admitting missed keys, of warming up and of refreshing. Returns whether more is
  // due.
  bool maintain();
  // Brings the keys that are held up to date. The store reads the same log before it answers.
  void apply(const Delta& delta, uint64_t version);

 private:
  using Clock = std::chrono::steady_clock;

  void admit_misses();
  bool warm();
  bool refresh();
  void make_room();
  // Holds what the store now has for these keys.
  void reload(const std::vector<int64_t>& keys);
  void drop(const std::vector<int64_t>& keys);
  uint64_t vacancies() const;
  const IndexEntry* find(int64_t key) const;

  const TableConfig& config_;
  const TableMemory memory_;
  const HostIndex index_;
  const Epochs& epochs_;
  TableWriter& writer_;
  StoreClient& store_;
  const uint64_t step_;  // The most keys in one delta.
  bool has_overflowed_ = false;
  std::vector<int64_t> warm_keys_;  // The last comes first.
  Clock::time_point next_refresh_, next_attempt_;
  uint64_t refreshed_entries_ = 0;
};

}  // namespace hotrow
