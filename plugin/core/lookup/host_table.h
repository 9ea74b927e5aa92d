// One process's handle of a table in host memory. The table's files are not read again after the
// load, and all changes arrive through the update log.
#pragma once

#include <algorithm>
#include <memory>
#include <string>

#include "core/lookup/lookup_counters.h"
#include "core/table/pooling.h"
#include "core/table/table_files.h"
#include "core/tiers/store_client.h"

namespace hotrow {

class Follower;

// Rows from a tiered table's store, in the table's storage format.
struct FetchedRows {
  std::vector<const std::byte*> rows;  // One for each requested key; null if the key is absent.
  // The log version of the rows. It is later than the table's while an update is being applied.
  uint64_t version() const { return answer.version; }

  // These two own the memory that `rows` points into.
  StoreClient::Answer answer;
  std::vector<std::byte> converted;
};

// How far a table has followed its log.
struct TableProgress {
  uint64_t version, spare_rows;
  double time;         // The Unix time at which `version` was logged, or zero for version 0.
  double lag_seconds;  // How long ago the version after it was logged, or zero if none has been.
};

class HOTROW_API HostTable {
 public:
  // Exists while a GPU cache that takes lookups is in a generation. The cache's Snapshot outlives
  // it.
  class CacheMark {
   public:
    CacheMark(const HostTable& table, const Snapshot& held)
        : count_(table.caches_by_parity_[held.generation() % 2]) {
      ++count_;
    }
    ~CacheMark() { --count_; }
    CacheMark(const CacheMark&) = delete;
    CacheMark& operator=(const CacheMark&) = delete;

   private:
    std::atomic<uint32_t>& count_;
  };

  // Reuses a copy that this process or a related one holds, if it was loaded from the same files
  // or, in a server, from equal ones. Otherwise it loads the table and checks it against its
  // bundle's manifest. A copy that has stopped following its log is never reused.
  static std::shared_ptr<HostTable> open(const TableConfig& config, const Progress& progress = {});
  ~HostTable();

  // Each call sees all of an update or none of it. Calls within one ReadTransaction see the same
  // version.
  void lookup(const int64_t* keys, uint64_t count, float default_value, float* out) const;
  void pool(const int64_t* keys, uint64_t count, const Pooling& pooling, float default_value,
            float* out) const;

  // These are for a tiered table, and take keys that index_key has converted. `fetch` gets rows
  // that host memory lacks from the store, and `note_uses` tells the eviction policy about hits.
  FetchedRows fetch(const std::vector<int64_t>& keys) const;
  void note_uses(const std::vector<int64_t>& keys) const;

  // Throws a StoreError if the table has been unable to follow its log for longer than
  // HOTROW_STALE_SECONDS. Every lookup calls it first. While the table is healthy it is one load.
  void check_not_stale() const {
    if (memory().header().is_stalled()) fail_after_grace_period();
  }
  Obstacle obstacle() const { return memory().header().obstacle; }
  // Says why the table cannot follow its log without a reload. Empty if it needs none.
  std::string needs_reload() const;

  const Segment& segment() const { return *segment_; }
  TableMemory memory() const { return TableMemory(*segment_); }
  const Epochs& epochs() const { return *epochs_; }
  // Takes a further slot among the table's readers.
  std::unique_ptr<Epochs> new_registration() const;
  const std::string& folder() const { return config_.folder; }
  bool is_tiered() const { return store_ != nullptr; }
  const TableShape& shape() const { return memory().shape(); }
  RowFormat format() const { return config_.format; }
  bool keys_are_32_bit() const { return config_.keys_are_32_bit; }
  uint64_t row_count() const { return shape().rows; }
  uint64_t duplicate_keys() const { return memory().header().duplicate_keys; }
  uint64_t digest() const { return memory().header().digest; }
  // The version of the update log that lookups see.
  uint64_t version() const { return memory().version(); }
  // For a tiered table: the latest version that any lookup has got from the store.
  uint64_t newest_fetched() const { return newest_fetched_; }
  uint64_t newest_version() const { return std::max(version(), newest_fetched()); }
  // A lookup that is launched from now on, on any of this process's GPUs, sees no earlier version.
  uint64_t oldest_version_in_use() const;
  TableProgress progress() const;
  const LookupCounters& counters() const { return counters_; }

 private:
  class RowFinder;

  HostTable(const TableConfig& config, const std::string& folder_as_written,
            const Progress& progress);
  void open_frozen(const std::string& folder_as_written, const Progress& progress);
  void attach_or_load(const std::string& folder_as_written, const Progress& progress);
  bool attach_if_equal(const Segment& segment, const RecordedChecksums& recorded);
  void register_handle();
  std::string describe_obstacle() const;
  void fail_after_grace_period() const;

  TableConfig config_;
  uint64_t source_;
  const pid_t process_;
  std::unique_ptr<Segment> segment_;
  std::unique_ptr<Epochs> epochs_;
  std::unique_ptr<StoreClient> store_;
  // The latest version that a lookup has got from the store. Later lookups must not go back.
  mutable std::atomic<uint64_t> newest_fetched_{0};
  mutable std::atomic<uint32_t> caches_by_parity_[2]{};
  mutable LookupCounters counters_;
  std::unique_ptr<Follower> follower_;
};

}  // namespace hotrow
