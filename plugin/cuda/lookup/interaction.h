// A DLRM's lookup and dot interaction in one kernel, which never writes the rows to memory.
#pragma once

#include <memory>
#include <vector>

#include "cuda/cache/cache.h"

namespace hotrow {

// All pointers are device memory. `dense` and `out` have the same type.
struct InteractionRequest {
  const void* keys;  // [samples, keys_per_sample]
  bool keys_are_int64;
  const void* dense;  // [samples, width]
  void* out;          // [samples, columns]
  bool is_fp16;
  int64_t samples;
  const int32_t* live_samples = nullptr;  // As in LookupRequest.
};

// A sample has n vectors: its dense one, then a row for each key. Output column c holds, for
// v = columns[c]: the dot product of vectors v / n and v % n if v < n * n; element v - n * n of the
// dense vector above that; and zero for -1, which pads the output to a width that suits a GEMM.
class HOTROW_API Interaction {
 public:
  static constexpr int kMaxVectors = 32, kMaxWidth = 1024;

  // FP16 requests run on tensor cores from compute capability 8.0, for widths that are multiples of
  // 8, unless `portable`. All others run an equivalent kernel in plain FP32 arithmetic.
  Interaction(std::shared_ptr<Cache> cache, int keys_per_sample,
              const std::vector<int32_t>& columns, bool portable = false);

  // Does not allocate, lock or wait, unless the table is tiered.
  void run_async(const InteractionRequest& request, Stream stream) const;

 private:
  void launch(const CacheView& view, const InteractionRequest& request, Stream stream) const;

  std::shared_ptr<Cache> cache_;
  int keys_per_sample_;
  int column_count_;
  DeviceBuffer sources_;
  bool uses_tensor_cores_;
};

}  // namespace hotrow
