// The CUDA resources that a worker owns.
#pragma once

#include "cuda/base/device.h"

namespace hotrow::executor {

// Streams are reused and never destroyed, because PyTorch keeps a cuBLAS workspace of tens of
// megabytes for every stream that it has seen.
class WorkerStream {
 public:
  explicit WorkerStream(int device);
  ~WorkerStream();
  WorkerStream(const WorkerStream&) = delete;
  WorkerStream& operator=(const WorkerStream&) = delete;

  operator Stream() const { return stream_; }

 private:
  const int device_;
  Stream stream_;
};

// Host memory that kernels can read and write at the same address.
class PinnedBuffer {
 public:
  explicit PinnedBuffer(int device) : device_(device) {}
  ~PinnedBuffer() { release(); }
  PinnedBuffer(const PinnedBuffer&) = delete;
  PinnedBuffer& operator=(const PinnedBuffer&) = delete;

  // Returns whether the buffer had to move, which loses its contents.
  bool grow_to(size_t bytes);
  std::byte* data() const { return data_; }
  size_t capacity() const { return capacity_; }

 private:
  void release();

  const int device_;
  std::byte* data_ = nullptr;
  size_t capacity_ = 0;
};

}  // namespace hotrow::executor
