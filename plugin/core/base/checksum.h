// Checksums of stored data. They are written here because this library is preloaded into other
// people's servers, where a second copy of zlib or OpenSSL could clash with the server's own.
#pragma once

#include <cstdint>
#include <string>

#include "core/base/error.h"

namespace hotrow {

// CRC-32C, for the update log. Pass an earlier result as `so_far` to continue it.
HOTROW_API uint32_t crc32c(const void* data, uint64_t bytes, uint32_t so_far = 0);

// The CRC-32 of zlib, for table digests, which Python computes with its standard library.
uint32_t crc32(const void* data, uint64_t bytes);

// 64-bit FNV-1a. Unlike std::hash it is the same in every build, so it can name shared things.
uint64_t hash_text(const std::string& text);

}  // namespace hotrow
