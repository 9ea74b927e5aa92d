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

  // Now, rather than when it was opened.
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

// Differs whenever the file has been replaced or written to. Empty if there is no such file.
std::string identity_of(const std::string& path);

// Excludes other processes' locks on the same path, if it exists, until it goes.
class PathLock {
 public:
  explicit PathLock(const std::string& path);
  ~PathLock();
  PathLock(const PathLock&) = delete;
  PathLock& operator=(const PathLock&) = delete;

 private:
  int descriptor_;
};

// Writes beside `path`, then renames, so readers see the old contents or the new.
void replace_file(const std::string& path, const std::string& contents);

}  // namespace hotrow
