// Reading a request's keys in a kernel.
#pragma once

#include "cuda/kernels/reader.cuh"
#include "cuda/lookup/lookup.h"

namespace hotrow {

__device__ inline PendingKey load_key(const LookupRequest& request, int64_t i) {
  return {request.keys, request.keys_are_int64, i * request.key_stride};
}

__device__ inline int64_t key_of(const LookupRequest& request, const PendingKey& pending) {
  const int64_t key = pending.value();
  return key < 0 ? key + request.negative_offset : key;
}

__device__ inline int64_t count_live_keys(const LookupRequest& request) {
  if (!request.live_samples) return request.count;
  return min(request.count, __ldg(request.live_samples) * request.keys_per_sample);
}

}  // namespace hotrow
