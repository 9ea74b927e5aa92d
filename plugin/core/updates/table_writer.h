// Applies deltas to a table while lookups read it, by read-copy-update (RCU). Only one process at a
// time has a writer for a table.
//
// 1. New values are copied to spare rows, which no reader can reach.
// 2. Each changed index entry gets a mark that leads to both its old row and its new one.
// 3. The generation advances. New readers resolve every mark to the new row, so the whole delta
//    becomes visible at once.
// 4. When the old generation has no readers left (epochs.h), the marks are replaced by the new
//    rows, and the old rows become spare.
//
// A directly addressed table then moves the rows to their homes; see direct.h.
#pragma once

#include <array>

#include "core/table/table_memory.h"
#include "core/updates/update_log.h"

namespace hotrow {

class TableWriter {
 public:
  // Thrown if `stopping` is set during a wait for readers. The next writer finishes the update.
  struct Stopped {};

  // Takes over from the previous writer, at whichever step that one was stopped or killed.
  TableWriter(const TableConfig& config, TableMemory memory, Epochs& epochs,
              const std::atomic<bool>& stopping);

  // A delta that changes at most this many keys is sure to fit.
  uint64_t room() const;
  uint64_t spare_rows() const { return free_rows_.size(); }

  // Returns true once every reader in every process sees the delta, or false if it does not fit.
  // If it returns false or throws an Error, the table is unchanged.
  // `when_staged` is called between steps 2 and 3, and may wait there.
  bool apply(const Delta& delta, uint64_t version, const std::function<void()>& when_staged = {});

 private:
  // The index entries and spare rows that are reserved for a delta. Readers cannot see them yet.
  struct Plan {
    std::vector<Change> changes;
    std::vector<uint32_t> rows;  // The new row of each upserted key.
    uint64_t rows_taken = 0;
    uint32_t depth;
  };

  void recover();
  bool claim(const Delta& delta, Plan& plan);
  Change* claim_entry(int64_t key, bool may_add, Plan& plan);
  void move_rows_home(const std::vector<Change>& applied, uint64_t version);
  bool has_home(int64_t key) const { return static_cast<uint64_t>(key) < index_.direct_rows; }
  uint32_t round_of(const IndexEntry& entry) const;
  void release(const Plan& plan);
  void publish(const std::vector<Change>& changes, uint32_t depth, uint64_t version,
               const std::function<void()>& when_staged = {});
  void wait_while(bool (Epochs::*is_in_use)() const) const;

  const TableConfig& config_;
  const TableMemory memory_;
  const HostIndex index_;
  Epochs& epochs_;
  const std::atomic<bool>& stopping_;
  std::vector<uint32_t> free_rows_;
  // For a direct table, whose depth falls again: how many entries each probe round has.
  std::array<int64_t, kMaxRounds> entries_by_round_{};
};

}  // namespace hotrow
