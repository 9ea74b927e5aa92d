// The processes that share tables.
#pragma once

#include <sys/types.h>

#include <cstdint>
#include <vector>

namespace hotrow {

// This process, those that HOTROW_TABLE_OWNER lists, and their children.
std::vector<pid_t> related_processes();

// The id in the high half and the start time in the low, so a reused id is another process.
// Zero if the process has ended.
uint64_t process_stamp(pid_t process);
inline pid_t process_of(uint64_t stamp) { return stamp >> 32; }

}  // namespace hotrow
