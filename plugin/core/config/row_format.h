#pragma once

#include <cstddef>
#include <cstdint>

#include "core/base/error.h"

namespace hotrow {

enum class Storage : uint8_t { kFp32, kFp16, kBf16, kInt8 };
constexpr const char* kStorageNames[] = {"fp32", "fp16", "bf16", "int8"};
constexpr uint32_t kMaxWidth = 16384;

// The layout of a row in memory. The host table and the GPU cache hold the same bytes, so a row
// reads the same from either. An int8 row is its values, padded to four bytes, then a float scale.
struct RowFormat {
  Storage storage;
  uint32_t width;

  HOTROW_HOST_DEVICE uint32_t scale_offset() const { return (width + 3) & ~3u; }
  HOTROW_HOST_DEVICE uint32_t bytes() const {
    if (storage == Storage::kInt8) return scale_offset() + sizeof(float);
    return width * (storage == Storage::kFp32 ? 4 : 2);
  }
};

// Rounds to nearest, ties to even. Returns false if the storage cannot hold one of the values.
HOTROW_API bool encode_row(RowFormat format, const float* values, std::byte* row);
[[noreturn]] HOTROW_API void fail_to_encode(RowFormat format, const std::string& which_row);
void decode_row(RowFormat format, const std::byte* row, float* values);

}  // namespace hotrow
