#include "core/base/checksum.h"

#include <array>
#include <cstring>

#ifdef __x86_64__
#include <immintrin.h>
#endif

namespace hotrow {
namespace {

using CrcTable = std::array<uint32_t, 256>;

constexpr CrcTable make_table(uint32_t polynomial) {
  CrcTable table{};
  for (uint32_t byte = 0; byte < table.size(); ++byte) {
    uint32_t crc = byte;
    for (int bit = 0; bit < 8; ++bit) crc = (crc >> 1) ^ (crc & 1 ? polynomial : 0);
    table[byte] = crc;
  }
  return table;
}

constexpr CrcTable kCrc32cTable = make_table(0x82F63B78), kCrc32Table = make_table(0xEDB88320);

uint32_t add_bytes(const CrcTable& table, uint32_t crc, const uint8_t* data, uint64_t bytes) {
  for (uint64_t i = 0; i < bytes; ++i) crc = (crc >> 8) ^ table[(crc ^ data[i]) & 0xFF];
  return crc;
}

#ifdef __x86_64__
__attribute__((target("sse4.2"))) uint32_t add_crc32c_words(uint64_t crc, const uint8_t* data,
                                                            uint64_t words) {
  for (uint64_t i = 0; i < words; ++i) {
    uint64_t word;
    std::memcpy(&word, data + i * sizeof word, sizeof word);
    crc = _mm_crc32_u64(crc, word);
  }
  return crc;
}

constexpr uint64_t kFoldBytes = 64;

// CRC folding: carry-less multiplication shrinks the data to 64 bytes with the same remainder.
__attribute__((target("pclmul"))) uint32_t fold_crc32(uint32_t crc, const uint8_t* data,
                                                      uint64_t folds) {
  // x^(512 - 32) and x^(512 + 32) modulo the polynomial, bit-reflected.
  const __m128i multipliers = _mm_set_epi64x(0x1C6E41596, 0x154442BD4);
  const auto* input = reinterpret_cast<const __m128i*>(data);
  __m128i lanes[4];
  for (__m128i& lane : lanes) lane = _mm_loadu_si128(input++);
  lanes[0] ^= _mm_cvtsi32_si128(crc);
  for (uint64_t fold = 1; fold < folds; ++fold) {
    for (__m128i& lane : lanes) {
      lane = _mm_clmulepi64_si128(lane, multipliers, 0x00) ^
             _mm_clmulepi64_si128(lane, multipliers, 0x11) ^ _mm_loadu_si128(input++);
    }
  }
  return add_bytes(kCrc32Table, 0, reinterpret_cast<const uint8_t*>(lanes), kFoldBytes);
}
#endif

}  // namespace

uint32_t crc32c(const void* data, uint64_t bytes, uint32_t so_far) {
  const auto* input = static_cast<const uint8_t*>(data);
  uint32_t crc = ~so_far;
  uint64_t done = 0;
#ifdef __x86_64__
  crc = add_crc32c_words(crc, input, bytes / 8);
  done = bytes / 8 * 8;
#endif
  return ~add_bytes(kCrc32cTable, crc, input + done, bytes - done);
}

uint32_t crc32(const void* data, uint64_t bytes) {
  const auto* input = static_cast<const uint8_t*>(data);
  uint32_t crc = ~0u;
  uint64_t done = 0;
#ifdef __x86_64__
  if (bytes >= kFoldBytes && __builtin_cpu_supports("pclmul")) {
    crc = fold_crc32(crc, input, bytes / kFoldBytes);
    done = bytes / kFoldBytes * kFoldBytes;
  }
#endif
  return ~add_bytes(kCrc32Table, crc, input + done, bytes - done);
}

uint64_t hash_text(const std::string& text) {
  uint64_t hash = 0xCBF29CE484222325;
  for (const uint8_t byte : text) hash = (hash ^ byte) * 0x100000001B3;
  return hash;
}

}  // namespace hotrow
