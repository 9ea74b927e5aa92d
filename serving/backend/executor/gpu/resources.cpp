#include "backend/executor/gpu/resources.h"

#include <algorithm>
#include <map>
#include <mutex>
#include <vector>

#include "cuda/base/runtime.h"

namespace hotrow::executor {
namespace {

constexpr size_t kSmallestBuffer = 64 << 10;

struct IdleStreams {
  std::mutex mutex;
  std::map<int, std::vector<Stream>> by_device;
};

// Never destroyed, since a model may be released while the process exits.
IdleStreams& idle_streams() {
  static IdleStreams& only = *new IdleStreams;
  return only;
}

}  // namespace

WorkerStream::WorkerStream(int device) : device_(device) {
  const std::lock_guard lock(idle_streams().mutex);
  std::vector<Stream>& idle = idle_streams().by_device[device];
  if (idle.empty()) {
    const BackgroundScope scope(device);
    check(cudaStreamCreateWithFlags(&stream_, cudaStreamNonBlocking), "creating a stream");
  } else {
    stream_ = idle.back();
    idle.pop_back();
  }
}

WorkerStream::~WorkerStream() {
  const std::lock_guard lock(idle_streams().mutex);
  idle_streams().by_device[device_].push_back(stream_);
}

bool PinnedBuffer::grow_to(size_t bytes) {
  if (data_ && bytes <= capacity_) return false;
  const size_t wanted = std::max({bytes, capacity_ * 3 / 2, kSmallestBuffer});
  const BackgroundScope scope(device_);
  void* fresh = nullptr;
  check(cudaHostAlloc(&fresh, wanted, cudaHostAllocMapped), "allocating pinned host memory");
  release();
  data_ = static_cast<std::byte*>(fresh);
  capacity_ = wanted;
  return true;
}

void PinnedBuffer::release() {
  if (!data_) return;
  const BackgroundScope scope(device_);
  cudaFreeHost(data_);
}

}  // namespace hotrow::executor
