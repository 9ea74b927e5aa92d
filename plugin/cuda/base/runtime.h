// Error checking and RAII wrappers for the CUDA runtime.
#pragma once

#include <cuda_runtime_api.h>

#include "cuda/base/device.h"

namespace hotrow {

inline void check(cudaError_t status, const char* doing) {
  if (status == cudaSuccess) return;
  cudaGetLastError();  // Clear the error, or the next launch would report it as its own.
  throw DeviceError(concat("CUDA failed while ", doing, ": ", cudaGetErrorString(status)));
}

// This waits for the copy, so it is not for the request path.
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

// Makes a device current. It never throws, so that destructors can use it. With a bad device,
// ok() is false and the work inside the scope fails instead.
class DeviceScope {
 public:
  explicit DeviceScope(int device) noexcept {
    const int ordinal = cuda_ordinal(device);
    ok_ = cudaGetDevice(&previous_) == cudaSuccess;
    switched_ = ok_ && previous_ != ordinal;
    if (switched_) {
      ok_ = cudaSetDevice(ordinal) == cudaSuccess;
      switched_ = ok_;
    }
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

// For work off the request path. Without the relaxed capture mode, a wait or an allocation here
// would invalidate a graph that any other thread of the process is capturing.
class BackgroundScope : public DeviceScope {
 public:
  explicit BackgroundScope(int device) noexcept : DeviceScope(device) {
    cudaThreadExchangeStreamCaptureMode(&mode_);
  }
  ~BackgroundScope() { cudaThreadExchangeStreamCaptureMode(&mode_); }

 private:
  cudaStreamCaptureMode mode_ = cudaStreamCaptureModeRelaxed;
};

// A high-priority stream, so that its small kernels start ahead of queued lookup blocks. Waiting
// for it sleeps and does not spin.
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
