// Host memory as a cache of a table that lives in Redis or RocksDB. Rows are admitted and evicted
// through the same TableWriter as updates, so the GPU caches above it follow without further work.
//
// Invariant: every cached row belongs to the table's current version. An update replaces the cached
// rows and the version in one generation, and rows that the store gives at a later version are not
// admitted. A lookup can therefore tell whether its hits and its misses are of the same version.
#pragma once

#include <chrono>

#include "core/tiers/store_client.h"
#include "core/updates/table_writer.h"

namespace hotrow {

// Lookups report their hits and misses through these. Any thread of any process may call them.
void note_use(const TableMemory& memory, OverflowPolicy policy, const IndexEntry* entry);
void note_miss(const TableMemory& memory, int64_t key);

// Only the thread that writes the table may use this class.
class HostTier {
 public:
  HostTier(const TableConfig& config, TableMemory memory, const Epochs& epochs, TableWriter& writer,
           StoreClient& store);

  // Does one step of admission, warm-up and refresh. Returns whether more work is due.
  bool maintain();
  // Moves to a new version of the log. Only the delta's keys that are cached take effect here.
  void apply(const Delta& delta, uint64_t version);

 private:
  using Clock = std::chrono::steady_clock;

  void admit_misses();
  bool warm();
  bool refresh();
  void evict();
  // Caches the rows that the store has for these keys. Returns false if the store is at a later
  // version, in which case some of them were left as they are.
  bool reload(const std::vector<int64_t>& keys);
  bool store_is_ahead() const { return store_version_ > memory_.version(); }
  // Returns the cached ones among the delta's keys, each once and as the index stores it.
  std::vector<int64_t> find_cached(const Delta& delta) const;
  void drop(const std::vector<int64_t>& keys);
  uint64_t free_rows() const;
  const IndexEntry* find(int64_t key) const;

  const TableConfig& config_;
  const TableMemory memory_;
  const HostIndex index_;
  const Epochs& epochs_;
  TableWriter& writer_;
  StoreClient& store_;
  const uint64_t step_;         // The most keys in one delta.
  uint64_t store_version_ = 0;  // As of the store's last reply.
  bool has_overflowed_ = false;
  std::vector<int64_t> warm_keys_;  // In reverse order, so that the next ones are at the end.
  Clock::time_point next_refresh_, next_attempt_;
  uint64_t refreshed_entries_ = 0;
};

}  // namespace hotrow
