// One process's handle of a table in host memory. The files are not read again after the load;
// changes come through the update log.
#pragma once

#include <memory>
#include <string>

#include "core/table/pooling.h"
#include "core/table/table_files.h"
#include "core/tiers/store_client.h"

namespace hotrow {

class Follower;

// Rows from a tiered table's store, in the table's storage format.
struct OutsideRows {
  std::vector<const std::byte*> rows;  // For each key asked for; null if it is absent.
  StoreClient::Answer answer;
  std::vector<std::byte> converted;
};

class HOTROW_API HostTable {
 public:
  // Shares memory with the related processes' handles of the same files and format, and with
  // another served version of the table whose files are equal. Otherwise loads the table.
  static std::shared_ptr<HostTable> open(const TableConfig& config, const Progress& progress = {});
  ~HostTable();

  // Each call sees all of an update or none of it.
  void lookup(const int64_t* keys, uint64_t count, float default_value, float* out) const;
  void pool(const int64_t* keys, uint64_t count, const Pooling& pooling, float default_value,
            float* out) const;

  // For a tiered table, with keys as the index spells them: the rows that host memory lacked, and
  // word of those that it had.
  OutsideRows fetch(const std::vector<int64_t>& keys) const;
  void note_uses(const std::vector<int64_t>& keys) const;

  const Segment& segment() const { return *segment_; }
  TableMemory memory() const { return TableMemory(*segment_); }
  const Epochs& epochs() const { return *epochs_; }
  const TableShape& shape() const { return memory().shape(); }
  RowFormat format() const { return config_.format; }
  bool keys_are_32_bit() const { return config_.keys_are_32_bit; }
  uint64_t row_count() const { return shape().rows; }
  uint64_t duplicate_keys() const { return memory().header().duplicate_keys; }
  // Of the update log.
  uint64_t version() const { return memory().version(); }

 private:
  class RowFinder;

  HostTable(const TableConfig& config, uint64_t source, const Progress& progress);
  void find_or_load(const Progress& progress);
  bool join_if_equal(const Segment& segment);

  TableConfig config_;
  uint64_t source_;
  const pid_t process_;
  std::unique_ptr<Segment> segment_;
  std::unique_ptr<Epochs> epochs_;
  std::unique_ptr<StoreClient> store_;
  std::unique_ptr<Follower> follower_;
};

}  // namespace hotrow
