#include "core/base/file.h"

#include <fcntl.h>
#include <sys/file.h>
#include <sys/stat.h>
#include <unistd.h>

#include <cerrno>
#include <cstring>

namespace hotrow {
namespace {

// If the group cannot be copied, the file's actual group gets no more rights than all other users.
bool copy_permissions(const std::string& model, int descriptor) {
  struct stat status;
  if (stat(model.c_str(), &status) != 0) return fchmod(descriptor, 0644) == 0;
  mode_t mode = (status.st_mode & 0666) | S_IWUSR;
  if (fchown(descriptor, status.st_uid, status.st_gid) != 0 &&
      fchown(descriptor, -1, status.st_gid) != 0) {
    mode &= ~S_IRWXG | ((mode & S_IRWXO) << 3);
  }
  return fchmod(descriptor, mode) == 0;
}

}  // namespace

InputFile::InputFile(std::string path) : path_(std::move(path)) {
  // O_NONBLOCK keeps a named pipe from hanging the open; regular files ignore it.
  descriptor_ = open(path_.c_str(), O_RDONLY | O_CLOEXEC | O_NONBLOCK);
  if (descriptor_ < 0) fail(path_, ": cannot open: ", std::strerror(errno));
  struct stat status;
  if (fstat(descriptor_, &status) != 0 || !S_ISREG(status.st_mode)) {
    close(descriptor_);
    fail(path_, ": expected a regular file");
  }
  size_ = status.st_size;
}

InputFile::~InputFile() { close(descriptor_); }

uint64_t InputFile::current_size() const {
  struct stat status;
  if (fstat(descriptor_, &status) != 0) fail(path_, ": cannot read: ", std::strerror(errno));
  return status.st_size;
}

bool InputFile::is_still_at_path() const { return is_open_at_path(descriptor_, path_); }

void InputFile::read(uint64_t offset, uint64_t bytes, void* out) const {
  auto* cursor = static_cast<char*>(out);
  while (bytes > 0) {
    const ssize_t got = pread(descriptor_, cursor, bytes, offset);
    if (got < 0 && errno == EINTR) continue;
    if (got < 0) fail(path_, ": cannot read: ", std::strerror(errno));
    if (got == 0) fail(path_, ": ended at byte ", offset, " while being read, expected ", size_);
    cursor += got;
    offset += got;
    bytes -= got;
  }
}

std::string InputFile::read_all() const {
  std::string contents(size_, '\0');
  read(0, size_, contents.data());
  return contents;
}

bool is_open_at_path(int descriptor, const std::string& path) {
  struct stat held, named;
  return fstat(descriptor, &held) == 0 && stat(path.c_str(), &named) == 0 &&
         held.st_dev == named.st_dev && held.st_ino == named.st_ino;
}

std::string identity_of(const std::string& path) {
  struct stat status;
  if (stat(path.c_str(), &status) != 0) return "";
  return concat(status.st_dev, ':', status.st_ino, ':', status.st_size, ':', status.st_mtim.tv_sec,
                '.', status.st_mtim.tv_nsec);
}

PathLock::PathLock(const std::string& path)
    : descriptor_(open(path.c_str(), O_RDONLY | O_CLOEXEC | O_NONBLOCK)) {
  while (descriptor_ >= 0 && flock(descriptor_, LOCK_EX) != 0 && errno == EINTR) continue;
}

PathLock::~PathLock() {
  if (descriptor_ < 0) return;
  flock(descriptor_, LOCK_UN);  // Closing is not enough if another thread has forked.
  close(descriptor_);
}

void replace_file(const std::string& path, const std::string& contents,
                  const std::string& permissions_from) {
  std::string draft = path + ".XXXXXX";
  const int descriptor = mkostemp(draft.data(), O_CLOEXEC);
  if (descriptor < 0) fail(path, ": cannot write: ", std::strerror(errno));
  size_t written = 0;
  while (written < contents.size()) {
    const ssize_t put = write(descriptor, contents.data() + written, contents.size() - written);
    if (put < 0 && errno != EINTR) break;
    if (put > 0) written += put;
  }
  const bool done = written == contents.size() && copy_permissions(permissions_from, descriptor) &&
                    fsync(descriptor) == 0 && rename(draft.c_str(), path.c_str()) == 0;
  const int cause = errno;
  close(descriptor);
  if (!done) {
    unlink(draft.c_str());
    fail(path, ": cannot write: ", std::strerror(cause));
  }
}

}  // namespace hotrow
