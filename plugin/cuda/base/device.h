// The few CUDA runtime calls that the adapters need, declared without any CUDA header.
#pragma once

#include <cstddef>
#include <cstdint>
#include <string>
#include <vector>

#include "core/base/error.h"

struct CUstream_st;

namespace hotrow {

using Stream = CUstream_st*;

// The CUDA version and the GPU architectures that this library was built for.
HOTROW_API int cuda_version();
HOTROW_API std::string cuda_architectures();

// Returns the reason why no GPU can be used, or an empty string if one can.
HOTROW_API std::string why_no_gpu();
// Why this process's GPU caches can no longer be trusted, or an empty string. The first fault is
// kept for good, because CUDA cannot recover a failed context without a new process.
HOTROW_API const char* gpu_fault();
HOTROW_API void record_gpu_fault(const std::string& reason);
// Throws a DeviceError if there has been a fault.
HOTROW_API void check_no_gpu_fault();

// A `device` anywhere in hotrow is a logical GPU. These two functions translate between those and
// CUDA's ordinals. The numbers are the same unless HOTROW_LOGICAL_GPUS divides each real GPU into
// several, which lets tests run the code for several GPUs on one.
HOTROW_API int cuda_ordinal(int device) noexcept;
HOTROW_API std::vector<int> devices_on(int ordinal);

HOTROW_API int current_device();
HOTROW_API uint64_t free_gpu_bytes(int device);
// Makes `device` current on this thread, and returns the previously current one.
HOTROW_API int exchange_device(int device);
HOTROW_API void synchronize(Stream stream);
// Copies between any two kinds of memory, in order on `stream`, and waits for the copy.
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

  // Both copy in order on `stream`, and wait for the copy.
  void upload(const void* from, uint64_t bytes, Stream stream) const;
  void download(void* to, uint64_t bytes, Stream stream) const;

 private:
  void copy(void* to, const void* from, uint64_t bytes, Stream stream) const;

  int device_;
  uint64_t bytes_;
  std::byte* data_ = nullptr;
};

}  // namespace hotrow
