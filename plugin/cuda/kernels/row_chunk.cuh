// Vectorised loads and stores: a few adjacent values of a row, moved with one instruction.
#pragma once

#include <cuda_fp16.h>
#include <cuda_fp8.h>

#include <type_traits>

#include "core/config/row_format.h"

namespace hotrow {

struct Word32 {
  uint4 low, high;
};

template <typename Bits>
__device__ Bits load_word(const Bits* from) {
  return __ldcg(from);
}
__device__ inline Word32 load_word(const Word32* from) {
  return {__ldcg(&from->low), __ldcg(&from->high)};
}

template <typename Bits>
__device__ void store_word(Bits* to, Bits bits) {
  __stcs(to, bits);
}
__device__ inline void store_word(Word32* to, Word32 bits) {
  __stcs(&to->low, bits.low);
  __stcs(&to->high, bits.high);
}

template <int Bytes>
using Word = std::conditional_t<
    Bytes >= 16, std::conditional_t<Bytes == 32, Word32, uint4>,
    std::conditional_t<Bytes == 8, uint2,
                       std::conditional_t<Bytes == 4, uint32_t,
                                          std::conditional_t<Bytes == 2, uint16_t, uint8_t>>>>;

// The type of one stored element. For int4 that is a pair of codes.
template <Storage S>
using Stored = std::conditional_t<S == Storage::kFp32, float,
                                  std::conditional_t<is_integer(S), uint8_t, uint16_t>>;

template <Storage S, int Values>
struct RowChunk {
  static constexpr int kBytes = (value_bits(S) * Values + 7) / 8;
  using Bits = Word<kBytes>;
  union {
    Bits bits;
    Stored<S> stored[kBytes / sizeof(Stored<S>)];
  };
  float scale, bias;

  // This bypasses L1, which could still hold the row that was in this cache slot before.
  __device__ void load(const std::byte* row, uint32_t chunk, RowFormat format) {
    if constexpr (S == Storage::kInt4 && Values == 1) {
      bits = __ldcg(reinterpret_cast<const Bits*>(row) + chunk / 2) >> (chunk % 2 * 4);
    } else {
      bits = load_word(reinterpret_cast<const Bits*>(row) + chunk);
    }
    if constexpr (is_integer(S)) {
      const uint32_t offset = RowFormat{S, format.width}.scale_offset();
      const float2 affine = __ldcg(reinterpret_cast<const float2*>(row + offset));
      scale = affine.x;
      bias = affine.y;
    }
  }

  // The result is bit for bit that of decode_row on the host.
  __device__ float operator[](int i) const {
    if constexpr (S == Storage::kFp32) return stored[i];
    if constexpr (S == Storage::kFp16) return __half2float(__ushort_as_half(stored[i]));
    if constexpr (S == Storage::kBf16) return __uint_as_float(uint32_t{stored[i]} << 16);
    if constexpr (S == Storage::kInt8) return __fadd_rn(__fmul_rn(stored[i], scale), bias);
    if constexpr (S == Storage::kInt4) {
      return __fadd_rn(__fmul_rn(stored[i / 2] >> (i % 2 * 4) & 15, scale), bias);
    }
  }
};

template <typename T, int Values>
__device__ void store_chunk_as(void* out, int64_t chunk, const float (&values)[Values]) {
  using Bits = Word<sizeof(T) * Values>;
  alignas(Bits) T converted[Values];
#pragma unroll
  for (int i = 0; i < Values; ++i) converted[i] = values[i];
  // A streaming store, so that L2 evicts the output before the index and the hot rows.
  store_word(static_cast<Bits*>(out) + chunk, *reinterpret_cast<Bits*>(converted));
}

template <int Values>
__device__ void store_chunk(void* out, bool as_fp16, int64_t chunk, const float (&values)[Values]) {
  if (as_fp16) {
    store_chunk_as<__half>(out, chunk, values);
  } else {
    store_chunk_as<float>(out, chunk, values);
  }
}

// Rounding to FP16 first gives the codes that a separate QuantizeLinear would. The conversion
// saturates.
template <int Values>
__device__ void store_chunk_in_fp8(void* out, float factor, int64_t chunk,
                                   const float (&values)[Values]) {
  alignas(8) __nv_fp8x2_storage_t codes[(Values + 1) / 2];
#pragma unroll
  for (int i = 0; i < Values; i += 2) {
    const float2 pair = __half22float2(__floats2half2_rn(values[i], values[(i + 1) % Values]));
    codes[i / 2] =
        __nv_cvt_float2_to_fp8x2({pair.x * factor, pair.y * factor}, __NV_SATFINITE, __NV_E4M3);
  }
  store_word(static_cast<Word<Values>*>(out) + chunk, *reinterpret_cast<Word<Values>*>(codes));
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
    case Storage::kInt4:
      return work(std::integral_constant<Storage, Storage::kInt4>());
  }
}

}  // namespace hotrow
