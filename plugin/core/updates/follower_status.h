// How far the running servers of a table have followed its log, for `hotrow update` to read.
//
// A status is posted as a read lock on the table's folder, at an offset that spells it. That needs
// no right to write, crosses containers that share the folder, and ends with the process.
#pragma once

#include <cstdint>
#include <string>
#include <vector>

#include "core/base/error.h"

namespace hotrow {

enum class Obstacle : uint8_t { kNone, kNoRoom, kSharedWithOtherFiles, kBadLog };
constexpr const char* kObstacleNames[] = {"", "no room", "shared", "bad log"};

struct FollowerStatus {
  uint64_t version;
  uint64_t room;      // For the keys of one delta.
  Obstacle obstacle;  // To the next version.
};

class StatusPost {
 public:
  explicit StatusPost(std::string folder) : folder_(std::move(folder)) {}
  ~StatusPost();
  StatusPost(const StatusPost&) = delete;
  StatusPost& operator=(const StatusPost&) = delete;

  // Does nothing where the folder is missing or takes no locks.
  void post(const FollowerStatus& status);
  void withdraw();

 private:
  const std::string folder_;
  int descriptor_ = -1;
  int64_t posted_ = -1;
};

// Servers that are in the same state appear once.
HOTROW_API std::vector<FollowerStatus> read_statuses(const std::string& folder);

}  // namespace hotrow
