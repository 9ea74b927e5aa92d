#include "cuda/base/device.h"

#include <algorithm>
#include <atomic>
#include <cstdlib>
#include <numeric>

#include "cuda/base/runtime.h"

namespace hotrow {
namespace {

std::atomic<const char*> first_fault{nullptr};

int devices_per_gpu() {
  constexpr int kMost = 32;
  static const int count = [&] {
    const char* variable = std::getenv("HOTROW_LOGICAL_GPUS");
    return std::clamp(variable ? std::atoi(variable) : 1, 1, int{kMost});
  }();
  return count;
}

}  // namespace

const char* gpu_fault() {
  const char* fault = first_fault.load();
  return fault ? fault : "";
}

// libhotrow_gate.so finds this by name, to fail Triton's health checks.
extern "C" HOTROW_API const char* hotrow_gpu_fault() { return gpu_fault(); }

void record_gpu_fault(const std::string& reason) {
  static const std::string& kept = *new std::string(reason);  // Only the first caller sets it.
  first_fault = kept.c_str();
}

void check_no_gpu_fault() {
  if (const char* fault = first_fault.load()) throw DeviceError(fault);
}

int cuda_version() { return CUDART_VERSION; }

std::string cuda_architectures() { return HOTROW_CUDA_ARCHITECTURES; }

std::string why_no_gpu() {
  int count = 0, driver = 0;
  const cudaError_t status = cudaGetDeviceCount(&count);
  if (status == cudaSuccess && count > 0) return "";
  cudaGetLastError();
  cudaDriverGetVersion(&driver);
  if (driver == 0) return "no NVIDIA driver is installed";
  return concat(cudaGetErrorString(status), " (the driver supports CUDA ", driver / 1000,
                ", hotrow was built with CUDA ", CUDART_VERSION / 1000, ")");
}

int cuda_ordinal(int device) noexcept { return device < 0 ? device : device / devices_per_gpu(); }

std::vector<int> devices_on(int ordinal) {
  std::vector<int> devices(devices_per_gpu());
  std::iota(devices.begin(), devices.end(), ordinal * devices_per_gpu());
  return devices;
}

int current_device() {
  if (const std::string why = why_no_gpu(); !why.empty()) fail("no usable GPU: ", why);
  int ordinal;
  check(cudaGetDevice(&ordinal), "finding the current GPU");
  return ordinal * devices_per_gpu();
}

uint64_t free_gpu_bytes(int device) {
  const BackgroundScope scope(device);
  if (!scope.ok()) check(cudaErrorInvalidDevice, "selecting a GPU");
  size_t free_bytes, total_bytes;
  check(cudaMemGetInfo(&free_bytes, &total_bytes), "measuring free GPU memory");
  return free_bytes;
}

int exchange_device(int device) {
  const int previous = current_device();
  check(cudaSetDevice(cuda_ordinal(device)), "selecting a GPU");
  return previous;
}

void synchronize(Stream stream) { check(cudaStreamSynchronize(stream), "waiting for a stream"); }

void copy_and_wait(void* to, const void* from, uint64_t bytes, Stream stream) {
  check(cudaMemcpyAsync(to, from, bytes, cudaMemcpyDefault, stream), "copying a buffer");
  synchronize(stream);
}

DeviceBuffer::DeviceBuffer(int device, uint64_t bytes, const std::string& remedy)
    : device_(device), bytes_(bytes) {
  const BackgroundScope scope(device);
  if (!scope.ok()) check(cudaErrorInvalidDevice, "selecting a GPU");
  const cudaError_t status = cudaMalloc(reinterpret_cast<void**>(&data_), bytes);
  if (status == cudaErrorMemoryAllocation) {
    cudaGetLastError();
    size_t free_bytes = 0, total_bytes = 0;
    cudaMemGetInfo(&free_bytes, &total_bytes);
    throw DeviceError(concat("GPU ", device, " is out of memory: ", bytes, " bytes wanted, ",
                             free_bytes, " free. ", remedy));
  }
  check(status, "allocating GPU memory");
}

DeviceBuffer::~DeviceBuffer() {
  const BackgroundScope scope(device_);
  cudaFree(data_);
}

void DeviceBuffer::copy(void* to, const void* from, uint64_t bytes, Stream stream) const {
  if (bytes > bytes_) fail("found a copy of ", bytes, " bytes, expected at most ", bytes_);
  const BackgroundScope scope(device_);
  copy_and_wait(to, from, bytes, stream);
}

void DeviceBuffer::upload(const void* from, uint64_t bytes, Stream stream) const {
  copy(data_, from, bytes, stream);
}

void DeviceBuffer::download(void* to, uint64_t bytes, Stream stream) const {
  copy(to, data_, bytes, stream);
}

}  // namespace hotrow
