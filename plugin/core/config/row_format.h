#pragma once

#include <cstddef>
#include <cstdint>

#include "core/base/error.h"

namespace hotrow {

enum class Storage : uint8_t { kFp32, kFp16, kBf16, kInt8, kInt4 };
constexpr const char* kStorageNames[] = {"fp32", "fp16", "bf16", "int8", "int4"};
constexpr uint32_t kMaxWidth = 16384;

HOTROW_HOST_DEVICE constexpr uint32_t value_bits(Storage storage) {
  if (storage == Storage::kFp32) return 32;
  if (storage == Storage::kInt4) return 4;
  return storage == Storage::kInt8 ? 8 : 16;
}

HOTROW_HOST_DEVICE constexpr bool is_integer(Storage storage) { return value_bits(storage) <= 8; }

// The layout of a row. A narrow table's file, the host table and the GPU cache hold the same bytes,
// so a row reads the same from each.
//
// An integer row is its unsigned codes, padded with zeros to a multiple of 8 bytes, then a float
// scale and a float bias. int4 has two codes in a byte, the lower nibble first. A value is
// code * scale + bias, rounded after each operation.
struct RowFormat {
  Storage storage;
  uint32_t width;

  HOTROW_HOST_DEVICE uint32_t scale_offset() const {
    return (width * value_bits(storage) + 63) / 64 * 8;
  }
  HOTROW_HOST_DEVICE uint32_t bytes() const {
    if (is_integer(storage)) return scale_offset() + 2 * sizeof(float);
    return width * (value_bits(storage) / 8);
  }
};

// Rounds to nearest, ties to even. Returns false if the storage cannot hold one of the values.
HOTROW_API bool encode_row(RowFormat format, const float* values, std::byte* row);
[[noreturn]] HOTROW_API void fail_to_encode(RowFormat format, const std::string& which_row);
HOTROW_API void decode_row(RowFormat format, const std::byte* row, float* values);

}  // namespace hotrow
