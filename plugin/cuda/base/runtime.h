// Scopes and owners for the CUDA runtime.
#pragma once

#include <cuda_runtime_api.h>

#include "cuda/base/device.h"

namespace hotrow {

inline void check(cudaError_t status, const char* doing) {
  if (status == cudaSuccess) return;
  cudaGetLastError();  // Or the next launch would report this failure as its own.
  fail("CUDA failed while ", doing, ": ", cudaGetErrorString(status));
}

// Off the request path: returns when the copy is done.
inline void copy_to_gpu(void* to, const void* from, size_t bytes) {
  copy_and_wait(to, from, bytes, cudaStreamPerThread);
}

template <typename... Kernels>
void load_kernels(Kernels*... kernels) {
  cudaFuncAttributes unused;
  (check(cudaFuncGetAttributes(&unused, reinterpret_cast<const void*>(kernels)),
         "loading a kernel (was hotrow built for this GPU?)"),
   ...);
}

// Makes a device current. It cannot throw, so that destructors can use it: with a bad device, the
// work inside the scope fails instead, or ok() says so.
class DeviceScope {
 public:
  explicit DeviceScope(int device) noexcept {
    ok_ = cudaGetDevice(&previous_) == cudaSuccess;
    switched_ = ok_ && previous_ != device;
    if (switched_) switched_ = ok_ = cudaSetDevice(device) == cudaSuccess;
  }
  ~DeviceScope() {
    if (switched_) cudaSetDevice(previous_);
  }
  DeviceScope(const DeviceScope&) = delete;
  DeviceScope& operator=(const DeviceScope&) = delete;

  bool ok() const { return ok_; }

 private:
  int previous_ = 0;
  bool switched_, ok_;
};

// For work off the request path. Without the relaxed mode, a wait or an allocation here would
// invalidate a graph that any other thread of the process is capturing.
class BackgroundScope : public DeviceScope {
 public:
  explicit BackgroundScope(int device) noexcept : DeviceScope(device) {
    cudaThreadExchangeStreamCaptureMode(&mode_);
  }
  ~BackgroundScope() { cudaThreadExchangeStreamCaptureMode(&mode_); }

 private:
  cudaStreamCaptureMode mode_ = cudaStreamCaptureModeRelaxed;
};

// A stream whose small kernels start ahead of queued lookup blocks, and whose waits sleep.
class SideStream {
 public:
  SideStream() {
    int lowest, highest;
    check(cudaDeviceGetStreamPriorityRange(&lowest, &highest), "reading stream priorities");
    check(cudaStreamCreateWithPriority(&stream_, cudaStreamNonBlocking, highest),
          "creating a stream");
    check(cudaEventCreateWithFlags(&done_, cudaEventBlockingSync | cudaEventDisableTiming),
          "creating an event");
  }
  ~SideStream() {
    cudaEventDestroy(done_);
    cudaStreamDestroy(stream_);
  }
  SideStream(const SideStream&) = delete;
  SideStream& operator=(const SideStream&) = delete;

  operator cudaStream_t() const { return stream_; }

  void wait() const {
    check(cudaEventRecord(done_, stream_), "maintaining the cache");
    check(cudaEventSynchronize(done_), "maintaining the cache");
  }

 private:
  cudaStream_t stream_;
  cudaEvent_t done_;
};

}  // namespace hotrow
