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

  // `bytes` must be a multiple of kAlignment.
  static std::unique_ptr<Segment> create(const std::string& name, uint64_t bytes);

  // Maps the first published segment that a related process holds and that both filters accept.
  // Returns null if there is none.
  //
  // It opens the holder's descriptor through /proc/PID/fd, as memfd_create(2) describes. Passing
  // descriptors over a Unix socket would need a thread in every holder to answer.
  // HOTROW_TABLE_OWNER promises sharing with any listed process or child, including a forked one,
  // which has no such thread, and a stopped one, which would block the load.
  using NameFilter = std::function<bool(const std::string&)>;
  using Filter = std::function<bool(const Segment&)>;
  static std::unique_ptr<Segment> attach(const NameFilter& wanted, const Filter& accepts);
  ~Segment();

  std::byte* data() const { return data_; }
  uint64_t bytes() const { return bytes_; }
  // The same in every process that has the segment, and different for every other segment.
  uint32_t id() const;

  // Declares the contents complete, so that other processes may attach.
  void publish() const;

  // These let a segment's creator keep a resource for as long as others rely on it. A lease lasts
  // until its Segment is destroyed or its process ends.
  bool take_lease() const;
  bool has_leases() const;
  void wait_for_leases() const;

 private:
  Segment(int descriptor, uint64_t bytes);
  void populate() const;

  int descriptor_;
  uint64_t bytes_;
  std::byte* data_;
};

}  // namespace hotrow
