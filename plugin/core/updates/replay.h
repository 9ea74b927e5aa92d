// Log replay: reducing a run of records to their net effect. Loading a table, compaction, rollback
// and the stores all use this one implementation.
#pragma once

#include "core/updates/update_log.h"

namespace hotrow {

// Each changed key appears once, with its last change, in the order of the log.
struct NetChange {
  std::vector<int64_t> keys, deleted;
  std::vector<uint64_t> row_offsets;  // Where in the log each of `keys` has its row.
};

// Checks the records' keys against their checksums, and does not read their rows.
HOTROW_API NetChange replay(const UpdateLog& log, const std::vector<LogRecord>& records,
                            bool keys_are_32_bit);

}  // namespace hotrow
