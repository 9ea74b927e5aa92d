#pragma once

#include <cstdint>

#include "core/base/error.h"

namespace hotrow {

// CRC-32C. Pass an earlier result as `so_far` to continue it.
HOTROW_API uint32_t crc32c(const void* data, uint64_t bytes, uint32_t so_far = 0);

// 64-bit FNV-1a, for names that every build must derive alike.
uint64_t hash_text(const std::string& text);

}  // namespace hotrow
