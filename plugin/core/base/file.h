#pragma once

#include <cstdint>
#include <string>

#include "core/base/error.h"

namespace hotrow {

// A regular file open for reading. Every failure names the path.
class HOTROW_API InputFile {
 public:
  explicit InputFile(std::string path);
  ~InputFile();
  InputFile(const InputFile&) = delete;
  InputFile& operator=(const InputFile&) = delete;

  const std::string& path() const { return path_; }
  int descriptor() const { return descriptor_; }
  uint64_t size() const { return size_; }

  // size() is the size when the file was opened, and this is its size now.
  uint64_t current_size() const;
  bool is_still_at_path() const;

  // Safe to call from several threads.
  void read(uint64_t offset, uint64_t bytes, void* out) const;
  std::string read_all() const;

 private:
  std::string path_;
  uint64_t size_;
  int descriptor_;
};

// Whether `path` still names the file or folder that `descriptor` has open.
bool is_open_at_path(int descriptor, const std::string& path);

// Returns a text that changes when the file is replaced or written, or "" if there is no file.
HOTROW_API std::string identity_of(const std::string& path);

// Holds an exclusive flock on a file until it is destroyed. A missing file is not locked.
class PathLock {
 public:
  explicit PathLock(const std::string& path);
  ~PathLock();
  PathLock(const PathLock&) = delete;
  PathLock& operator=(const PathLock&) = delete;

 private:
  int descriptor_;
};

// Writes beside `path` and then renames, so readers see either the old contents or the new. The
// file gets the owner and mode of `permissions_from`, if that exists.
void replace_file(const std::string& path, const std::string& contents,
                  const std::string& permissions_from);

}  // namespace hotrow
