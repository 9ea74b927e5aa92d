// GPU memory through which large pooled lookups read their misses. fetched_misses.cuh explains why.
#pragma once

#include <memory>
#include <vector>

#include "cuda/lookup/lookup.h"

namespace hotrow {

// It serves one lookup at a time, on one GPU, so each stream or execution context needs its own.
class HOTROW_API MissBuffer {
 public:
  // The GPU's address translation covers a smaller table, in whatever order it is read.
  static constexpr uint64_t kSmallestTableBytes = 512 << 20;

  explicit MissBuffer(uint64_t smallest_table_bytes = kSmallestTableBytes)
      : smallest_table_bytes_(smallest_table_bytes) {}
  MissBuffer(const MissBuffer&) = delete;

  // Makes room for those of the requests that gain from it, unless the GPU is short of memory. It
  // may allocate, but only for larger requests than it has seen.
  void reserve(const LookupRequest* requests, size_t count);

  // How much of the buffer a request would use. That is nothing if it would not gain.
  uint64_t bytes_for(const LookupRequest& request) const;
  std::byte* data() const { return buffers_.empty() ? nullptr : buffers_.back()->data(); }
  uint64_t bytes() const { return buffers_.empty() ? 0 : buffers_.back()->bytes(); }

 private:
  const uint64_t smallest_table_bytes_;
  uint64_t most_wanted_ = 0;
  // The last is in use. The outgrown ones are kept, because a CUDA graph may have captured them.
  std::vector<std::unique_ptr<DeviceBuffer>> buffers_;
};

}  // namespace hotrow
