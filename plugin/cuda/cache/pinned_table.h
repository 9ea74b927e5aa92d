#pragma once

#include <map>
#include <mutex>

#include "core/base/segment.h"
#include "cuda/base/runtime.h"

namespace hotrow {

// Keeps a table's segment pinned, once for all GPUs, for zero-copy reads. One lock covers both the
// reference count and the CUDA call, so a new cache cannot pin a table while another unpins it.
class PinnedTable {
 public:
  explicit PinnedTable(const Segment& segment) : host_(segment.data()) {
    const std::lock_guard lock(pins().mutex);
    if (pins().users[host_] == 0) {
      const cudaError_t status = cudaHostRegister(
          host_, segment.bytes(), cudaHostRegisterPortable | cudaHostRegisterMapped);
      if (status != cudaSuccess) {
        cudaGetLastError();
        fail("cannot pin ", segment.bytes(), " bytes of host memory: ", cudaGetErrorString(status),
             ". Raise the locked-memory limit (ulimit -l; in Docker, --ulimit memlock=-1), or "
             "choose a smaller format in embedding_storage_per_table");
      }
    }
    ++pins().users[host_];
  }

  ~PinnedTable() {
    const std::lock_guard lock(pins().mutex);
    if (--pins().users[host_] > 0) return;
    pins().users.erase(host_);
    cudaHostUnregister(host_);
  }

  template <typename T>
  static T* on_device(T* host) {
    void* address;
    check(cudaHostGetDevicePointer(&address, const_cast<std::remove_const_t<T>*>(host), 0),
          "mapping the host table");
    return static_cast<T*>(address);
  }

 private:
  struct Pins {
    std::mutex mutex;
    std::map<void*, int> users;
  };

  static Pins& pins() {
    static auto& instance = *new Pins;
    return instance;
  }

  void* host_;
};

}  // namespace hotrow
