#pragma once

#include <cstddef>
#include <cstdint>
#include <functional>
#include <memory>
#include <string>

#include "core/base/error.h"

namespace hotrow {

// Memory that several processes can map and pin. It is a memfd: nothing is left behind when its
// last user dies, and the size of /dev/shm does not limit it.
class HOTROW_API Segment {
 public:
  static constexpr uint64_t kAlignment = 64 << 10;  // The largest page size in use.
  static uint64_t align(uint64_t bytes) { return (bytes + kAlignment - 1) & ~(kAlignment - 1); }

  // `bytes` is aligned.
  static std::unique_ptr<Segment> create(const std::string& name, uint64_t bytes);
  // The first finished segment that a related process holds and both filters accept, or null.
  using NameFilter = std::function<bool(const std::string&)>;
  using Filter = std::function<bool(const Segment&)>;
  static std::unique_ptr<Segment> attach(const NameFilter& wanted, const Filter& suits);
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
