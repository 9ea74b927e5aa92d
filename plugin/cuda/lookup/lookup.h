// The request path. Nothing here allocates, locks or waits, so a CUDA graph can capture it.
// Tiered tables are the exception: see TableConfig::is_tiered.
#pragma once

#include "core/table/pooling.h"
#include "cuda/cache/cache.h"

namespace hotrow {

class MissBuffer;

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
  int64_t key_stride = 1;       // Key i is keys[i * key_stride], so a column needs no copy.
  int64_t negative_offset = 0;  // Added to a negative key, which ONNX counts from the end.
  // The distance between rows of `out`, in elements, so that they can be columns of a wider matrix.
  // Zero stands for the table's width.
  int64_t out_stride = 0;
  // If this points to an FP16 value, `out` gets the results divided by it, in FP8 (E4M3).
  const void* fp8_scale = nullptr;
};

// Up to 64 requests share a launch, whatever their tables, unless they are large and suit different
// kernels. They must be on one GPU. Large pooled requests read their misses faster through a buffer
// that has been reserved for them.
HOTROW_API void lookup_async(const LookupRequest* requests, size_t count, Stream stream,
                             const MissBuffer* misses = nullptr);

// Loads the kernels now, because loading one at its first launch can wait for the GPU.
void load_lookup_kernels();

}  // namespace hotrow
