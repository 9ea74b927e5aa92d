// Direct addressing, for a large table whose keys are 0 to N-1 in order. Key k has its row at
// position k, its home, so the table needs no index entry for it.
//
// The index holds only the exceptions, all in its overflow area: new keys, deleted keys (as
// tombstones), and keys that an update is changing. While there is none, the epoch's depth is zero
// and a lookup does not probe at all.
//
// Invariant: a key below N reads its home row only if it has no entry in the reader's epoch, and
// a home row is written only while its key has an entry in every reader's epoch.
// Why it holds: an update takes two generations. The first gives each key an entry that leads to a
// spare row, as in any table. Once no reader is older, the writer copies the row to its home, and
// the second generation removes the entry. Both give the same values, so only the first is a new
// version. If the writer dies in between, the entries stay, and are still right.
#pragma once

#include "core/table/index.h"

namespace hotrow {

// The index of a smaller table takes little memory, and stays in a GPU's L2 cache.
constexpr uint64_t kFewestDirectRows = 1 << 16;

// Completes a lookup in the index. `first_home` is the location of key 0's home, and `direct_rows`
// is N, or zero for an ordinary table.
HOTROW_HOST_DEVICE inline uint32_t or_home(uint32_t location, int64_t key, uint64_t direct_rows,
                                           uint32_t first_home = 0) {
  if (location == kDeleted) return kNowhere;
  const bool is_at_home = location == kNowhere && static_cast<uint64_t>(key) < direct_rows;
  return is_at_home ? first_home + static_cast<uint32_t>(key) : location;
}

}  // namespace hotrow
