#pragma once

#include <cstddef>
#include <cstdint>
#include <memory>
#include <string>

#include "core/error.h"

namespace hotrow {

// Memory that several processes can map and pin. It is a memfd: nothing is left behind when its
// last user dies, and the size of /dev/shm does not limit it.
class HOTROW_API Segment {
 public:
  // `bytes` is a multiple of the page size.
  static std::unique_ptr<Segment> create(const std::string& name, uint64_t bytes);
  // The finished segment of that name which the process in HOTROW_TABLE_OWNER holds, or null.
  static std::unique_ptr<Segment> attach(const std::string& name, uint64_t bytes);
  ~Segment();

  std::byte* data() const { return data_; }
  uint64_t bytes() const { return bytes_; }

  // Declares the contents complete, so that other processes may attach.
  void publish() const;

 private:
  Segment(int descriptor, uint64_t bytes);
  void populate() const;

  int descriptor_;
  uint64_t bytes_;
  std::byte* data_;
};

}  // namespace hotrow
