#pragma once

#include <cstdint>

namespace hotrow {

// Why a table in memory does not advance to the next version of its update log.
enum class Obstacle : uint8_t {
  kNone,
  kNoRoom,         // The next delta changes more keys than there are spare rows.
  kShared,         // Another version of the model uses the same memory.
  kBadLog,         // The log is damaged or cannot be read.
  kLogMissing,     // The log has been deleted, and no other has taken its place yet.
  kLogReplaced,    // The log no longer holds the versions that were applied.
  kFilesReplaced,  // The log is for other table files than the ones that were loaded.
  kFailed,         // The thread that applies updates has ended with an error.
};

// Indexed by Obstacle. plugin/updates/servers.py knows these names.
constexpr const char* kObstacleNames[] = {
    "", "no room", "shared", "bad log", "log missing", "log replaced", "files replaced", "failed"};

// Whether loading the table again would bring it up to date.
inline bool is_fixed_by_reload(Obstacle obstacle) {
  return obstacle == Obstacle::kNoRoom || obstacle == Obstacle::kLogReplaced ||
         obstacle == Obstacle::kFilesReplaced || obstacle == Obstacle::kFailed;
}

// Whether the log has versions that this copy of the table may never serve.
inline bool is_stall(Obstacle obstacle) {
  return is_fixed_by_reload(obstacle) || obstacle == Obstacle::kBadLog;
}

}  // namespace hotrow
