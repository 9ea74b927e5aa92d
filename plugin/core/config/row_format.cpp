#include "core/config/row_format.h"

#include <algorithm>
#include <cmath>
#include <cstring>

#include "core/base/float_bits.h"

namespace hotrow {
namespace {

constexpr uint32_t kSign = 0x80000000;
constexpr uint32_t kInfinity = 0x7F800000;

// The conversions use masks instead of branches, so that the loops around them vectorise.
uint16_t to_fp16(uint32_t bits) {
  const uint32_t magnitude = bits & ~kSign;
  // Adding 0.5 makes the FPU round to a multiple of 2^-24, the step between subnormal halves, and
  // leaves that multiple in the low bits.
  const uint32_t subnormal =
      reinterpret<uint32_t>(reinterpret<float>(magnitude) + 0.5f) - 0x3F000000;
  // Change the exponent's bias from 127 to 15, and round away 13 bits with ties to even.
  const uint32_t normal = (magnitude - (112u << 23) + 0xFFF + (magnitude >> 13 & 1)) >> 13;
  const uint32_t is_small = -static_cast<uint32_t>(magnitude < (113u << 23));
  const uint32_t number = (subnormal & is_small) | (std::min(normal, 0x7C00u) & ~is_small);
  return (bits >> 16 & 0x8000) | number | (magnitude > kInfinity ? 0x200 : 0);
}

uint16_t to_bf16(uint32_t bits) {
  const bool is_nan = (bits & ~kSign) > kInfinity;
  return is_nan ? bits >> 16 | 0x40 : (bits + 0x7FFF + (bits >> 16 & 1)) >> 16;
}

float from_bf16(uint16_t half) { return reinterpret<float>(uint32_t{half} << 16); }

// `overflow` is the magnitude, as float bits, from which a finite value rounds to infinity.
template <uint16_t (*narrow)(uint32_t)>
bool encode_halves(const float* values, uint32_t width, uint32_t overflow, std::byte* row) {
  auto* halves = reinterpret_cast<uint16_t*>(row);
  uint32_t overflowed = 0;
  for (uint32_t i = 0; i < width; ++i) {
    const auto bits = reinterpret<uint32_t>(values[i]);
    halves[i] = narrow(bits);
    overflowed |= (bits & ~kSign) - overflow < kInfinity - overflow;
  }
  return !overflowed;
}

template <float (*widen)(uint16_t)>
void decode_halves(const std::byte* row, uint32_t width, float* values) {
  const auto* halves = reinterpret_cast<const uint16_t*>(row);
  for (uint32_t i = 0; i < width; ++i) values[i] = widen(halves[i]);
}

// Maps a float's bits to an integer with the same order, and back. Integer minima vectorise.
int32_t in_order(int32_t bits) { return bits ^ (bits >> 31 & ~kSign); }

// The codes span the row from its least value to its greatest. The scale keeps 11 significant bits,
// so that encoding a decoded row finds the same scale and changes nothing. Rollback and the
// database tiers rely on that, because they carry rows as floats.
template <int Bits>
bool encode_codes(RowFormat format, const float* values, std::byte* row) {
  constexpr float kLastCode = (1 << Bits) - 1;
  int32_t least = INT32_MAX, greatest = INT32_MIN;
  for (uint32_t i = 0; i < format.width; ++i) {
    const int32_t rank = in_order(reinterpret<int32_t>(values[i]));
    least = std::min(least, rank);
    greatest = std::max(greatest, rank);
  }
  const float bias = reinterpret<float>(in_order(least)) + 0.0f;  // The sum is never -0.
  const float range = std::fabs(reinterpret<float>(in_order(greatest)) - bias);
  if (!std::isfinite(range)) return false;
  const float scale =
      reinterpret<float>((reinterpret<uint32_t>(range / kLastCode) + 0x1000) & ~0x1FFFu);
  if (!std::isfinite(kLastCode * scale + bias)) return false;

  const float divisor = scale > 0 ? scale : INFINITY;
  const auto code = [=](float value) -> uint8_t {
    // Adding 2^23 makes the FPU round to a whole number, and leaves it in the low bits.
    const int32_t rounded = reinterpret<int32_t>((value - bias) / divisor + 0x1p23f) - 0x4B000000;
    return std::min(rounded, (1 << Bits) - 1);
  };
  auto* __restrict codes = reinterpret_cast<uint8_t*>(row);
  std::memset(codes + format.scale_offset() - 8, 0, 8);
  if constexpr (Bits == 8) {
    for (uint64_t i = 0; i < format.width; ++i) codes[i] = code(values[i]);
  } else {
    for (uint64_t i = 0; i < format.width / 2; ++i) {
      codes[i] = code(values[2 * i]) | code(values[2 * i + 1]) << 4;
    }
    if (format.width % 2) codes[format.width / 2] = code(values[format.width - 1]);
  }
  const float affine[] = {scale, bias};
  std::memcpy(row + format.scale_offset(), affine, sizeof affine);
  return true;
}

template <int Bits>
void decode_codes(RowFormat format, const std::byte* row, float* __restrict values) {
  float affine[2];
  std::memcpy(affine, row + format.scale_offset(), sizeof affine);
  const auto value = [scale = affine[0], bias = affine[1]](int code) {
    return code * scale + bias;
  };
  const auto* codes = reinterpret_cast<const uint8_t*>(row);
  if constexpr (Bits == 8) {
    for (uint64_t i = 0; i < format.width; ++i) values[i] = value(codes[i]);
  } else {
    for (uint64_t i = 0; i < format.width / 2; ++i) {
      values[2 * i] = value(codes[i] & 15);
      values[2 * i + 1] = value(codes[i] >> 4);
    }
    if (format.width % 2) values[format.width - 1] = value(codes[format.width / 2] & 15);
  }
}

}  // namespace

bool encode_row(RowFormat format, const float* values, std::byte* row) {
  switch (format.storage) {
    case Storage::kFp16:
      return encode_halves<to_fp16>(values, format.width, 0x477FF000, row);
    case Storage::kBf16:
      return encode_halves<to_bf16>(values, format.width, 0x7F7F8000, row);
    case Storage::kInt8:
      return encode_codes<8>(format, values, row);
    case Storage::kInt4:
      return encode_codes<4>(format, values, row);
    default:
      std::memcpy(row, values, format.bytes());
      return true;
  }
}

void fail_to_encode(RowFormat format, const std::string& which_row) {
  fail(which_row, " has a value outside the range of ",
       kStorageNames[static_cast<int>(format.storage)],
       "; choose a wider format in embedding_storage_per_table");
}

void decode_row(RowFormat format, const std::byte* row, float* values) {
  switch (format.storage) {
    case Storage::kFp16:
      return decode_halves<from_fp16>(row, format.width, values);
    case Storage::kBf16:
      return decode_halves<from_bf16>(row, format.width, values);
    case Storage::kInt8:
      return decode_codes<8>(format, row, values);
    case Storage::kInt4:
      return decode_codes<4>(format, row, values);
    default:
      std::memcpy(values, row, format.bytes());
  }
}

}  // namespace hotrow
