// Changes a table beside its readers. One process at a time has a writer for it.
//
// New rows go to spare rows, and the changed entries get marks that lead to both the old row and
// the new. Advancing the generation then shows the whole delta at once. When the last reader of the
// old generation has left, the marks give way to the new rows, and the old ones become spare.
#pragma once

#include "core/table/table_memory.h"
#include "core/updates/update_log.h"

namespace hotrow {

class TableWriter {
 public:
  // Thrown if `stopping` is set during a wait. The next writer finishes the work.
  struct Stopped {};

  // Takes over from the last writer, wherever that one was stopped or killed.
  TableWriter(const TableConfig& config, TableMemory memory, Epochs& epochs,
              const std::atomic<bool>& stopping);

  // The most keys that a delta is sure to have room for.
  uint64_t room() const;
  uint64_t spare_rows() const { return free_rows_.size(); }

  // Returns when every reader in every process sees the delta. If there is no room it returns
  // false, and nothing has changed; nor has anything if it throws an Error.
  bool apply(const Delta& delta, uint64_t version);

 private:
  // A delta's claims on entries and on spare rows, which readers cannot see.
  struct Plan {
    std::vector<Change> changes;
    std::vector<uint32_t> rows;  // For each upserted key.
    uint64_t rows_taken = 0;
    uint32_t depth;
  };

  void recover();
  bool claim(const Delta& delta, Plan& plan);
  Change* claim_entry(int64_t key, bool may_add, Plan& plan);
  void release(const Plan& plan);
  void publish(const std::vector<Change>& changes, uint32_t depth, uint64_t version);
  void wait_for_old_readers() const;

  const TableConfig& config_;
  const TableMemory memory_;
  const HostIndex index_;
  Epochs& epochs_;
  const std::atomic<bool>& stopping_;
  std::vector<uint32_t> free_rows_;
};

}  // namespace hotrow
