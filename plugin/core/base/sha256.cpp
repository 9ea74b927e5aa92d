#include "core/base/sha256.h"

#include <algorithm>
#include <cstdio>
#include <cstring>

#ifdef __x86_64__
#include <immintrin.h>
#endif

namespace hotrow {
namespace {

using State = std::array<uint32_t, 8>;

constexpr uint64_t kBlockBytes = 64;
// The fractional parts of the cube roots of the first 64 primes.
alignas(16) constexpr uint32_t kRoundConstants[64] = {
    0x428A2F98, 0x71374491, 0xB5C0FBCF, 0xE9B5DBA5, 0x3956C25B, 0x59F111F1, 0x923F82A4, 0xAB1C5ED5,
    0xD807AA98, 0x12835B01, 0x243185BE, 0x550C7DC3, 0x72BE5D74, 0x80DEB1FE, 0x9BDC06A7, 0xC19BF174,
    0xE49B69C1, 0xEFBE4786, 0x0FC19DC6, 0x240CA1CC, 0x2DE92C6F, 0x4A7484AA, 0x5CB0A9DC, 0x76F988DA,
    0x983E5152, 0xA831C66D, 0xB00327C8, 0xBF597FC7, 0xC6E00BF3, 0xD5A79147, 0x06CA6351, 0x14292967,
    0x27B70A85, 0x2E1B2138, 0x4D2C6DFC, 0x53380D13, 0x650A7354, 0x766A0ABB, 0x81C2C92E, 0x92722C85,
    0xA2BFE8A1, 0xA81A664B, 0xC24B8B70, 0xC76C51A3, 0xD192E819, 0xD6990624, 0xF40E3585, 0x106AA070,
    0x19A4C116, 0x1E376C08, 0x2748774C, 0x34B0BCB5, 0x391C0CB3, 0x4ED8AA4A, 0x5B9CCA4F, 0x682E6FF3,
    0x748F82EE, 0x78A5636F, 0x84C87814, 0x8CC70208, 0x90BEFFFA, 0xA4506CEB, 0xBEF9A3F7, 0xC67178F2};

uint32_t rotate(uint32_t word, int bits) { return (word >> bits) | (word << (32 - bits)); }

void compress_block(State& state, const uint8_t* block) {
  uint32_t words[64];
  std::memcpy(words, block, kBlockBytes);
  for (int i = 0; i < 16; ++i) words[i] = __builtin_bswap32(words[i]);
  for (int i = 16; i < 64; ++i) {
    const uint32_t early = words[i - 15], late = words[i - 2];
    words[i] = words[i - 16] + (rotate(early, 7) ^ rotate(early, 18) ^ (early >> 3)) +
               words[i - 7] + (rotate(late, 17) ^ rotate(late, 19) ^ (late >> 10));
  }
  State working = state;
  for (int i = 0; i < 64; ++i) {
    const auto [a, b, c, d, e, f, g, h] = working;
    const uint32_t choice = (e & f) ^ (~e & g), majority = (a & b) ^ (a & c) ^ (b & c);
    const uint32_t first =
        h + (rotate(e, 6) ^ rotate(e, 11) ^ rotate(e, 25)) + choice + kRoundConstants[i] + words[i];
    const uint32_t second = (rotate(a, 2) ^ rotate(a, 13) ^ rotate(a, 22)) + majority;
    working = {first + second, a, b, c, d + first, e, f, g};
  }
  for (size_t i = 0; i < state.size(); ++i) state[i] += working[i];
}

#ifdef __x86_64__
// The SHA instructions hold the eight words of the state as ABEF and CDGH.
__attribute__((target("sha,sse4.1"))) void compress_in_hardware(State& state, const uint8_t* data,
                                                                uint64_t blocks) {
  const __m128i big_endian = _mm_set_epi64x(0x0C0D0E0F08090A0B, 0x0405060700010203);
  const auto* input = reinterpret_cast<const __m128i*>(data);
  const auto* constants = reinterpret_cast<const __m128i*>(kRoundConstants);
  __m128i abef = _mm_set_epi32(state[0], state[1], state[4], state[5]);
  __m128i cdgh = _mm_set_epi32(state[2], state[3], state[6], state[7]);
  for (uint64_t block = 0; block < blocks; ++block) {
    const __m128i abef_before = abef, cdgh_before = cdgh;
    __m128i words[4];  // The last 16 words of the message schedule, as a ring.
#pragma GCC unroll 16
    for (int i = 0; i < 16; ++i) {
      __m128i& next = words[i % 4];
      if (i < 4) {
        next = _mm_shuffle_epi8(_mm_loadu_si128(input++), big_endian);
      } else {
        const __m128i latest = words[(i + 3) % 4];
        next = _mm_sha256msg1_epu32(next, words[(i + 1) % 4]);
        next = _mm_add_epi32(next, _mm_alignr_epi8(latest, words[(i + 2) % 4], 4));
        next = _mm_sha256msg2_epu32(next, latest);
      }
      const __m128i summed = _mm_add_epi32(next, constants[i]);
      cdgh = _mm_sha256rnds2_epu32(cdgh, abef, summed);
      abef = _mm_sha256rnds2_epu32(abef, cdgh, _mm_shuffle_epi32(summed, 0x0E));
    }
    abef = _mm_add_epi32(abef, abef_before);
    cdgh = _mm_add_epi32(cdgh, cdgh_before);
  }
  uint32_t feba[4], hgdc[4];
  std::memcpy(feba, &abef, sizeof feba);
  std::memcpy(hgdc, &cdgh, sizeof hgdc);
  state = {feba[3], feba[2], hgdc[3], hgdc[2], feba[1], feba[0], hgdc[1], hgdc[0]};
}
#endif

void compress_blocks(State& state, const uint8_t* data, uint64_t blocks) {
#ifdef __x86_64__
  if (__builtin_cpu_supports("sha")) return compress_in_hardware(state, data, blocks);
#endif
  for (uint64_t block = 0; block < blocks; ++block)
    compress_block(state, data + block * kBlockBytes);
}

}  // namespace

void Sha256::add(const void* data, uint64_t bytes) {
  const auto* input = static_cast<const uint8_t*>(data);
  while (bytes > 0) {
    const uint64_t filled = total_bytes_ % kBlockBytes;
    uint64_t taken;
    if (filled == 0 && bytes >= kBlockBytes) {
      taken = bytes / kBlockBytes * kBlockBytes;
      compress_blocks(state_, input, taken / kBlockBytes);
    } else {
      taken = std::min(bytes, kBlockBytes - filled);
      std::memcpy(&partial_block_[filled], input, taken);
      if (filled + taken == kBlockBytes) compress_block(state_, partial_block_.data());
    }
    input += taken;
    bytes -= taken;
    total_bytes_ += taken;
  }
}

std::string Sha256::finish() {
  const uint64_t bit_count = __builtin_bswap64(total_bytes_ * 8);
  const uint8_t one_bit = 0x80, zero = 0;
  add(&one_bit, 1);
  while (total_bytes_ % kBlockBytes != kBlockBytes - sizeof bit_count) add(&zero, 1);
  add(&bit_count, sizeof bit_count);
  std::string digest;
  for (const uint32_t word : state_) {
    char digits[9];
    std::snprintf(digits, sizeof digits, "%08x", word);
    digest += digits;
  }
  return digest;
}

}  // namespace hotrow
