#include "core/updates/follower_status.h"

#include <fcntl.h>
#include <unistd.h>

#include <utility>

namespace hotrow {
namespace {

// From the top: the version, the room, the obstacle, and a zero that keeps locks from touching.
constexpr int kVersionShift = 28, kRoomShift = 3, kObstacleShift = 1;

int64_t encode(const FollowerStatus& status) {
  return status.version << kVersionShift | status.room << kRoomShift |
         uint64_t(status.obstacle) << kObstacleShift;
}

FollowerStatus decode(uint64_t offset) {
  return {offset >> kVersionShift, offset % (1 << kVersionShift) >> kRoomShift,
          Obstacle(offset % (1 << kRoomShift) >> kObstacleShift)};
}

struct flock range(short type, int64_t start, int64_t length) {
  return {type, SEEK_SET, start, length, 0};
}

void set_lock(int descriptor, short type, int64_t offset) {
  const struct flock lock = range(type, offset, 1);
  if (offset >= 0) fcntl(descriptor, F_OFD_SETLK, &lock);
}

int open_folder(const std::string& folder) {
  return open(folder.c_str(), O_RDONLY | O_DIRECTORY | O_CLOEXEC);
}

// The kernel names any one lock in a range, so look on both sides of it.
void collect(int descriptor, int64_t first, int64_t end, std::vector<FollowerStatus>& statuses) {
  struct flock lock = range(F_WRLCK, first, end - first);
  if (first >= end || fcntl(descriptor, F_OFD_GETLK, &lock) != 0 || lock.l_type == F_UNLCK ||
      lock.l_len != 1) {
    return;
  }
  collect(descriptor, first, lock.l_start, statuses);
  statuses.push_back(decode(lock.l_start));
  collect(descriptor, lock.l_start + 1, end, statuses);
}

}  // namespace

StatusPost::~StatusPost() {
  if (descriptor_ < 0) return;
  withdraw();  // A forked child would keep the lock through a close.
  close(descriptor_);
}

void StatusPost::withdraw() { set_lock(descriptor_, F_UNLCK, std::exchange(posted_, -1)); }

void StatusPost::post(const FollowerStatus& status) {
  if (descriptor_ < 0) descriptor_ = open_folder(folder_);
  const int64_t offset = encode(status);
  if (descriptor_ < 0 || offset == posted_) return;
  set_lock(descriptor_, F_RDLCK, offset);
  withdraw();
  posted_ = offset;
}

std::vector<FollowerStatus> read_statuses(const std::string& folder) {
  std::vector<FollowerStatus> statuses;
  const int descriptor = open_folder(folder);
  if (descriptor < 0) return statuses;
  collect(descriptor, 0, INT64_MAX, statuses);
  close(descriptor);
  return statuses;
}

}  // namespace hotrow
