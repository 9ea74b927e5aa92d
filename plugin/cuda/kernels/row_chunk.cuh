// Vectorised loads and stores: a few adjacent values of a row, moved with one instruction.
#pragma once

#include <cuda_fp16.h>

#include <type_traits>

#include "core/config/row_format.h"

namespace hotrow {

template <int Bytes>
using Word = std::conditional_t<
    Bytes == 16, uint4,
    std::conditional_t<Bytes == 8, uint2,
                       std::conditional_t<Bytes == 4, uint32_t,
                                          std::conditional_t<Bytes == 2, uint16_t, uint8_t>>>>;

template <Storage S>
using Stored = std::conditional_t<S == Storage::kFp32, float,
                                  std::conditional_t<S == Storage::kInt8, int8_t, uint16_t>>;

template <Storage S, int Values>
struct RowChunk {
  using Bits = Word<sizeof(Stored<S>) * Values>;
  union {
    Bits bits;
    Stored<S> stored[Values];
  };
  float scale;

  // This bypasses L1, which could still hold the row that was in this cache slot before.
  __device__ void load(const std::byte* row, uint32_t chunk, RowFormat format) {
    bits = __ldcg(reinterpret_cast<const Bits*>(row) + chunk);
    if constexpr (S == Storage::kInt8) {
      scale = __ldcg(reinterpret_cast<const float*>(row + format.scale_offset()));
    }
  }

  // The result is bit for bit that of decode_row on the host.
  __device__ float operator[](int i) const {
    if constexpr (S == Storage::kFp32) return stored[i];
    if constexpr (S == Storage::kFp16) return __half2float(__ushort_as_half(stored[i]));
    if constexpr (S == Storage::kBf16) return __uint_as_float(uint32_t{stored[i]} << 16);
    if constexpr (S == Storage::kInt8) return __fmul_rn(stored[i], scale);
  }
};

template <typename T, int Values>
__device__ void store_chunk_as(void* out, int64_t chunk, const float (&values)[Values]) {
  using Bits = Word<sizeof(T) * Values>;
  alignas(Bits) T converted[Values];
#pragma unroll
  for (int i = 0; i < Values; ++i) converted[i] = values[i];
  // A streaming store, so that L2 evicts the output before the index and the hot rows.
  __stcs(static_cast<Bits*>(out) + chunk, *reinterpret_cast<Bits*>(converted));
}

template <int Values>
__device__ void store_chunk(void* out, bool as_fp16, int64_t chunk, const float (&values)[Values]) {
  if (as_fp16) {
    store_chunk_as<__half>(out, chunk, values);
  } else {
    store_chunk_as<float>(out, chunk, values);
  }
}

// Calls work with the storage as a compile-time constant.
#pragma nv_exec_check_disable
template <typename Work>
__host__ __device__ __forceinline__ void with_storage(Storage storage, Work work) {
  switch (storage) {
    case Storage::kFp32:
      return work(std::integral_constant<Storage, Storage::kFp32>());
    case Storage::kFp16:
      return work(std::integral_constant<Storage, Storage::kFp16>());
    case Storage::kBf16:
      return work(std::integral_constant<Storage, Storage::kBf16>());
    case Storage::kInt8:
      return work(std::integral_constant<Storage, Storage::kInt8>());
  }
}

}  // namespace hotrow
