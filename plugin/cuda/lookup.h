// The request path. Nothing here allocates, locks or waits, so a CUDA graph can capture it.
#pragma once

#include "core/pooling.h"
#include "cuda/cache.h"

namespace hotrow {

// All pointers are device memory.
struct LookupRequest {
  const Cache* cache;
  const void* keys;
  bool keys_are_int64;
  int64_t count;
  void* out;  // [count, width], or [bags, width] when pooled.
  bool out_is_fp16;
  Pooling pooling;
  // For a batch padded to a captured graph's size: keys past the first *live_samples groups of
  // `keys_per_sample` are neither read from the table nor counted.
  const int32_t* live_samples = nullptr;
  int64_t keys_per_sample = 0;
};

// One launch serves up to 128 requests, whatever their tables. They must be on one GPU.
HOTROW_API void lookup_async(const LookupRequest* requests, size_t count, Stream stream);

// Loads the kernels now, because loading one at its first launch can wait for the GPU.
void load_lookup_kernels();

}  // namespace hotrow
