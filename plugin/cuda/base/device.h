// The little of the CUDA runtime that adapters need, with no CUDA header.
#pragma once

#include <cstddef>
#include <cstdint>
#include <string>

#include "core/base/error.h"

struct CUstream_st;

namespace hotrow {

using Stream = CUstream_st*;

// What this library was built with and for.
HOTROW_API int cuda_version();
HOTROW_API std::string cuda_architectures();

// Empty when a GPU can be used.
HOTROW_API std::string why_no_gpu();
HOTROW_API int current_device();
// Makes `device` current on this thread, and returns the one that was.
HOTROW_API int exchange_device(int device);
HOTROW_API void synchronize(Stream stream);
// Between any two kinds of memory. Ordered on `stream`, and returns when the copy is done.
HOTROW_API void copy_and_wait(void* to, const void* from, uint64_t bytes, Stream stream);

class HOTROW_API DeviceBuffer {
 public:
  // `remedy` ends the error message if the GPU has too little memory.
  DeviceBuffer(int device, uint64_t bytes, const std::string& remedy);
  ~DeviceBuffer();
  DeviceBuffer(const DeviceBuffer&) = delete;
  DeviceBuffer& operator=(const DeviceBuffer&) = delete;

  std::byte* data() const { return data_; }
  uint64_t bytes() const { return bytes_; }

  // Both are ordered on `stream`, and return when the copy is done.
  void upload(const void* from, uint64_t bytes, Stream stream) const;
  void download(void* to, uint64_t bytes, Stream stream) const;

 private:
  void copy(void* to, const void* from, uint64_t bytes, Stream stream) const;

  int device_;
  uint64_t bytes_;
  std::byte* data_ = nullptr;
};

}  // namespace hotrow
