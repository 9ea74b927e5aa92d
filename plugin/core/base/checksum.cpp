#include "core/base/checksum.h"

#include <cstring>

namespace hotrow {
namespace {

#ifdef __x86_64__
__attribute__((target("sse4.2"))) uint32_t add_words(uint64_t crc, const char* data,
                                                     uint64_t words) {
  for (uint64_t i = 0, word; i < words; ++i) {
    std::memcpy(&word, data + i * sizeof word, sizeof word);
    crc = __builtin_ia32_crc32di(crc, word);
  }
  return crc;
}
#endif

}  // namespace

uint32_t crc32c(const void* data, uint64_t bytes, uint32_t so_far) {
  const auto* text = static_cast<const char*>(data);
  uint32_t crc = ~so_far;
  uint64_t done = 0;
#ifdef __x86_64__
  crc = add_words(crc, text, bytes / 8);
  done = bytes / 8 * 8;
#endif
  for (; done < bytes; ++done) {
    crc ^= static_cast<uint8_t>(text[done]);
    for (int bit = 0; bit < 8; ++bit) crc = crc >> 1 ^ (crc & 1 ? 0x82F63B78 : 0);
  }
  return ~crc;
}

uint64_t hash_text(const std::string& text) {
  uint64_t hash = 0xCBF29CE484222325;
  for (const uint8_t byte : text) hash = (hash ^ byte) * 0x100000001B3;
  return hash;
}

}  // namespace hotrow
