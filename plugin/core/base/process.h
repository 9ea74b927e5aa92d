// Finding the processes that share tables, and telling whether one is alive.
#pragma once

#include <sys/types.h>

#include <cstdint>
#include <vector>

namespace hotrow {

// Returns this process, those that HOTROW_TABLE_OWNER lists, and their children.
std::vector<pid_t> related_processes();

// Identifies a process even if its id is later reused: the id is in the high half, and the start
// time in the low half. Returns zero if the process has ended.
uint64_t process_stamp(pid_t process);
inline pid_t process_of(uint64_t stamp) { return stamp >> 32; }

}  // namespace hotrow
