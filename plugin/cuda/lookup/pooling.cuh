// What the two pooling kernels share: equal_bags.cu for the commonest case, and any_bags.cuh for
// all others. Both are bound by memory latency, so they are designed to keep many rows in flight.
//
// A group is as many lanes as read one row with one load each, and it takes a run of consecutive
// bags. The warp first turns a tile of its groups' keys into row addresses, and each group then
// loads several rows before it adds any.
//
// A sum is repeatable: the order of its terms depends only on the bag's length and the rows' width,
// and not on the kernel, the batch or what is cached.
#pragma once

#include "cuda/kernels/row_chunk.cuh"
#include "cuda/lookup/job.cuh"
#include "cuda/lookup/request_keys.cuh"

namespace hotrow {

constexpr int kPooledValues = 8;
// A longer bag is divided among all the groups of a block.
constexpr int64_t kLongestShortBag = 256;

// Returns the row of the request's key number `position`, or null if the key is absent or not
// `wanted`. The whole warp calls it together, as Reader::find_for_each_lane.
__device__ inline const std::byte* find_row(const Job& job, Reader& reader, int64_t position,
                                            int64_t key, bool wanted, bool recorded) {
  const uint32_t slot = wanted ? job.fetched.slot_of(position, *job.view.readers) : kNowhere;
  const std::byte* row =
      reader.find_for_each_lane(key, wanted && slot == kNowhere, recorded && !job.fetched.slots);
  return slot == kNowhere ? row : job.fetched.rows + uint64_t{slot} * job.view.row_bytes;
}

// Where sums go, and in which type.
struct Output {
  void* data;
  bool is_fp16;
  float fp8_factor;  // Zero unless the output is in FP8.

  __device__ explicit Output(const LookupRequest& request)
      : data(request.out), is_fp16(request.out_is_fp16), fp8_factor(0) {
    const auto* scale = static_cast<const __half*>(request.fp8_scale);
    if (scale) fp8_factor = 1 / __half2float(__ldg(scale));
  }
};

// One lane's running sums.
template <int Values>
struct BagSum {
  float sums[Values] = {}, total = 0;
  // What every value gets alike: the biases of integer rows, and absent keys' default.
  float common = 0;

  template <Storage S>
  __device__ void add(const RowChunk<S, Values>& chunk, float weight) {
    if constexpr (is_integer(S)) {
      const float scale = chunk.scale * weight;
      common = fmaf(chunk.bias, weight, common);
#pragma unroll
      for (int v = 0; v < Values; ++v) sums[v] = fmaf(code(chunk, v), scale, sums[v]);
    } else {
#pragma unroll
      for (int v = 0; v < Values; ++v) sums[v] = fmaf(chunk[v], weight, sums[v]);
    }
  }

  // Writes the sums times `factor` to chunk number `place` of the output.
  __device__ void write(const Output& out, int64_t place, float factor) const {
    float values[Values];
#pragma unroll
    for (int v = 0; v < Values; ++v) values[v] = (sums[v] + common) * factor;
    if (out.fp8_factor != 0) {
      store_chunk_in_fp8(out.data, out.fp8_factor, place, values);
    } else {
      store_chunk(out.data, out.is_fp16, place, values);
    }
  }

  // Placing a code in the mantissa of 2^23 converts it several times as fast as the GPU's own
  // instruction does.
  template <Storage S>
  static __device__ float code(const RowChunk<S, Values>& chunk, int v) {
    constexpr uint32_t kExponent = 0x4B000000;
    uint32_t word;
    if constexpr (Values == 1) {
      word = kExponent | (chunk.bits & (S == Storage::kInt4 ? 15 : 255));
    } else if constexpr (S == Storage::kInt8) {
      word = __byte_perm(v < 4 ? chunk.bits.x : chunk.bits.y, kExponent, 0x7440 + v % 4);
    } else {
      word = __byte_perm(chunk.bits >> v % 2 * 4 & 0x0F0F0F0F, kExponent, 0x7440 + v / 2);
    }
    return __uint_as_float(word) - __uint_as_float(kExponent);
  }
};

}  // namespace hotrow
