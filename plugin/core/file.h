#pragma once

#include <cstdint>
#include <string>

#include "core/error.h"

namespace hotrow {

// A regular file open for reading. Every failure names the path.
class InputFile {
 public:
  explicit InputFile(std::string path);
  ~InputFile();
  InputFile(const InputFile&) = delete;
  InputFile& operator=(const InputFile&) = delete;

  const std::string& path() const { return path_; }
  uint64_t size() const { return size_; }
  // Differs whenever the file has been replaced or written to.
  const std::string& identity() const { return identity_; }

  // Safe to call from several threads.
  void read(uint64_t offset, uint64_t bytes, void* out) const;
  std::string read_all() const;

 private:
  std::string path_;
  std::string identity_;
  uint64_t size_;
  int descriptor_;
};

// Writes beside `path`, then renames, so readers see the old contents or the new.
void replace_file(const std::string& path, const std::string& contents);

}  // namespace hotrow
