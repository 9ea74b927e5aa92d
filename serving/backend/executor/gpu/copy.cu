#include <algorithm>

#include "backend/executor/gpu/copy.h"
#include "cuda/base/runtime.h"

namespace hotrow::executor {
namespace {

// Above this size the copy engine is faster, and leaves the multiprocessors to other streams.
constexpr size_t kLargestForKernel = 512 << 10;
constexpr unsigned kCopiesPerLaunch = 8, kThreadsPerBlock = 256;

struct Copies {
  Copy items[kCopiesPerLaunch];
};

// Each row of blocks makes one copy, and each thread moves 16 bytes of it.
__global__ void copy_kernel(const __grid_constant__ Copies copies) {
  const Copy& copy = copies.items[blockIdx.y];
  const size_t first = (blockIdx.x * kThreadsPerBlock + threadIdx.x) * sizeof(uint4);
  auto* to = static_cast<char*>(copy.to) + first;
  const auto* from = static_cast<const char*>(copy.from) + first;
  const bool is_aligned =
      (reinterpret_cast<uintptr_t>(to) | reinterpret_cast<uintptr_t>(from)) % sizeof(uint4) == 0;
  if (is_aligned && first + sizeof(uint4) <= copy.bytes) {
    *reinterpret_cast<uint4*>(to) = *reinterpret_cast<const uint4*>(from);
    return;
  }
  for (size_t i = 0; i < sizeof(uint4) && first + i < copy.bytes; ++i) to[i] = from[i];
}

}  // namespace

void copy_async(const std::vector<Copy>& copies, Stream stream) {
  Copies small;
  unsigned count = 0;
  size_t largest = 0;
  const auto launch = [&] {
    constexpr size_t kBytesPerBlock = kThreadsPerBlock * sizeof(uint4);
    const dim3 grid((largest + kBytesPerBlock - 1) / kBytesPerBlock, count);
    copy_kernel<<<grid, kThreadsPerBlock, 0, stream>>>(small);
    check(cudaGetLastError(), "launching a copy");
    count = largest = 0;
  };
  for (const Copy& copy : copies) {
    if (copy.bytes > kLargestForKernel) {
      check(cudaMemcpyAsync(copy.to, copy.from, copy.bytes, cudaMemcpyDefault, stream), "copying");
    } else if (copy.bytes > 0) {
      small.items[count++] = copy;
      largest = std::max(largest, copy.bytes);
      if (count == kCopiesPerLaunch) launch();
    }
  }
  if (count > 0) launch();
}

}  // namespace hotrow::executor
