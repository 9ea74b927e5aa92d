#include "core/updates/follower_status.h"

#include <fcntl.h>
#include <unistd.h>

#include <algorithm>

#include "core/base/file.h"
#include "core/table/index.h"

namespace hotrow {
namespace {

// From its highest bit down, an offset holds the version, the room, the obstacle and a zero. The
// zero keeps a server's old and new locks from being adjacent, which would make Linux merge them.
constexpr int kVersionShift = 29, kRoomShift = 4, kObstacleShift = 1;
constexpr int64_t kRefusalOffset = 1;  // It is odd, so it is no status.
// So is a role's offset, which holds one more than the copy's id, whether it is a standby, and a 1.
constexpr int kCopyShift = 2;
constexpr int64_t kStandbyBit = 2;

int64_t encode(const FollowerStatus& status) {
  return (status.version << kVersionShift) | (status.room << kRoomShift) |
         (uint64_t(status.obstacle) << kObstacleShift);
}

FollowerStatus decode(uint64_t offset) {
  const uint64_t room = (offset % (1 << kVersionShift)) >> kRoomShift;
  const uint64_t obstacle = (offset % (1 << kRoomShift)) >> kObstacleShift;
  return {offset >> kVersionShift, room, Obstacle(obstacle)};
}

struct flock byte_range(short type, int64_t start, int64_t length) {
  return {type, SEEK_SET, start, length, 0};
}

void set_lock(int descriptor, short type, int64_t offset) {
  const struct flock lock = byte_range(type, offset, 1);
  if (offset >= 0) fcntl(descriptor, F_OFD_SETLK, &lock);
}

int open_folder(const std::string& folder) {
  return open(folder.c_str(), O_RDONLY | O_DIRECTORY | O_CLOEXEC);
}

// The kernel reports one arbitrary lock in a range, so the search continues on both sides of it.
void collect_locks(int descriptor, int64_t first, int64_t end, std::vector<int64_t>& offsets) {
  if (first >= end) return;
  struct flock lock = byte_range(F_WRLCK, first, end - first);
  if (fcntl(descriptor, F_OFD_GETLK, &lock) != 0 || lock.l_type == F_UNLCK || lock.l_len != 1) {
    return;
  }
  collect_locks(descriptor, first, lock.l_start, offsets);
  offsets.push_back(lock.l_start);
  collect_locks(descriptor, lock.l_start + 1, end, offsets);
}

std::vector<int64_t> locked_offsets(const std::string& folder) {
  std::vector<int64_t> offsets;
  const int descriptor = open_folder(folder);
  if (descriptor < 0) return offsets;
  collect_locks(descriptor, 0, INT64_MAX, offsets);
  close(descriptor);
  return offsets;
}

}  // namespace

StatusLock::~StatusLock() {
  if (descriptor_ < 0) return;
  withdraw();  // Closing is not enough, because a forked child would keep the lock.
  close(descriptor_);
}

void StatusLock::post(const FollowerStatus& status) { lock_at(encode(status)); }

void StatusLock::post_refusal() { lock_at(kRefusalOffset); }

void StatusLock::post_role(uint32_t copy, bool is_writer) {
  lock_at(((int64_t{copy} + 1) << kCopyShift) | (is_writer ? 0 : kStandbyBit) | 1);
}

void StatusLock::withdraw() {
  set_lock(descriptor_, F_UNLCK, offset_);
  offset_ = -1;
}

void StatusLock::lock_at(int64_t offset) {
  if (descriptor_ >= 0 && !is_open_at_path(descriptor_, folder_)) {
    withdraw();
    close(descriptor_);
    descriptor_ = -1;
  }
  if (descriptor_ < 0) descriptor_ = open_folder(folder_);
  if (descriptor_ < 0 || offset == offset_) return;
  // Take the new lock before dropping the old one, so that the server never seems to be absent.
  set_lock(descriptor_, F_RDLCK, offset);
  withdraw();
  offset_ = offset;
}

std::vector<FollowerStatus> read_statuses(const std::string& folder) {
  std::vector<FollowerStatus> statuses;
  const std::vector<int64_t> offsets = locked_offsets(folder);
  for (const int64_t offset : offsets) {
    if (offset % 2 == 0) {
      statuses.push_back(decode(offset));
    } else if ((offset & kStandbyBit) &&
               !std::binary_search(offsets.begin(), offsets.end(), offset - kStandbyBit)) {
      statuses.push_back({0, kMaxChanges, Obstacle::kNone});
    }
  }
  return statuses;
}

bool has_refusal(const std::string& folder) {
  const std::vector<int64_t> offsets = locked_offsets(folder);
  return std::find(offsets.begin(), offsets.end(), kRefusalOffset) != offsets.end();
}

}  // namespace hotrow
