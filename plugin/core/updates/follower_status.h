// How the servers of a table tell `hotrow update` which version they serve.
//
// A status is a one-byte read lock (F_OFD_SETLK) on the table's folder, whose offset encodes it.
// Status files or a socket would be plainer, but would lose what the manual promises. A server
// needs only read access to its tables, and an update from another container or user finds it
// through the one thing that they share: the folder. A lock also ends with its process.
//
// Only the writer of a copy of the table posts a status, and it may die while other processes go on
// serving that copy. So each process also posts its role. A copy that has standbys but no writer is
// reported as being at version 0, and an update waits until one of them has taken over.
#pragma once

#include <cstdint>
#include <string>
#include <vector>

#include "core/base/error.h"
#include "core/table/obstacle.h"

namespace hotrow {

struct FollowerStatus {
  uint64_t version;
  uint64_t room;  // The most keys that the next delta may change.
  Obstacle obstacle;
};

// Holds at most one lock on a folder. It does nothing if the folder is missing or has no locks.
class HOTROW_API StatusLock {
 public:
  explicit StatusLock(std::string folder) : folder_(std::move(folder)) {}
  ~StatusLock();
  StatusLock(const StatusLock&) = delete;
  StatusLock& operator=(const StatusLock&) = delete;

  // Replaces the previous status. If the folder has been replaced, the lock moves to the new one.
  void post(const FollowerStatus& status);
  // Says instead that updates to this folder would not reach the server that uses it.
  void post_refusal();
  // Says instead what this process does for the copy of the table with this id.
  void post_role(uint32_t copy, bool is_writer);
  void withdraw();

 private:
  void lock_at(int64_t offset);

  const std::string folder_;
  int descriptor_ = -1;
  int64_t offset_ = -1;
};

// Servers that have the same status appear once.
HOTROW_API std::vector<FollowerStatus> read_statuses(const std::string& folder);
HOTROW_API bool has_refusal(const std::string& folder);

}  // namespace hotrow
