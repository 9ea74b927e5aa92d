#include "core/config/row_format.h"

#include <algorithm>
#include <cmath>
#include <cstring>

namespace hotrow {
namespace {

constexpr uint32_t kSign = 0x80000000;
constexpr uint32_t kInfinity = 0x7F800000;

template <typename To, typename From>
To reinterpret(From from) {
  To to;
  std::memcpy(&to, &from, sizeof to);
  return to;
}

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

float from_fp16(uint16_t half) {
  const uint32_t magnitude = half & 0x7FFFu;
  const uint32_t subnormal = reinterpret<uint32_t>(static_cast<int32_t>(magnitude) * 0x1p-24f);
  const uint32_t normal = (magnitude << 13) + (magnitude >= 0x7C00 ? 224u << 23 : 112u << 23);
  const uint32_t is_small = -static_cast<uint32_t>(magnitude < 0x400);
  return reinterpret<float>((half & 0x8000u) << 16 | (subnormal & is_small) | (normal & ~is_small));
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

bool encode_int8(RowFormat format, const float* values, std::byte* row) {
  uint32_t largest = 0;
  for (uint32_t i = 0; i < format.width; ++i) {
    largest = std::max(largest, reinterpret<uint32_t>(values[i]) & ~kSign);
  }
  const float scale = reinterpret<float>(largest) / 127;
  if (!std::isfinite(scale * 127)) return false;
  auto* steps = reinterpret_cast<int8_t*>(row);
  for (uint32_t i = 0; i < format.width; ++i) {
    steps[i] = scale > 0 ? std::clamp(std::rint(values[i] / scale), -127.0f, 127.0f) : 0;
  }
  std::memcpy(row + format.scale_offset(), &scale, sizeof scale);
  return true;
}

void decode_int8(RowFormat format, const std::byte* row, float* values) {
  float scale;
  std::memcpy(&scale, row + format.scale_offset(), sizeof scale);
  const auto* steps = reinterpret_cast<const int8_t*>(row);
  for (uint32_t i = 0; i < format.width; ++i) values[i] = steps[i] * scale;
}

}  // namespace

bool encode_row(RowFormat format, const float* values, std::byte* row) {
  switch (format.storage) {
    case Storage::kFp16:
      return encode_halves<to_fp16>(values, format.width, 0x477FF000, row);
    case Storage::kBf16:
      return encode_halves<to_bf16>(values, format.width, 0x7F7F8000, row);
    case Storage::kInt8:
      return encode_int8(format, values, row);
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
      return decode_int8(format, row, values);
    default:
      std::memcpy(values, row, format.bytes());
  }
}

}  // namespace hotrow
