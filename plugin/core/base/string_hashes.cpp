#include "core/base/string_hashes.h"

#include <cstring>

namespace hotrow {
namespace string_hashes {
namespace {

static_assert(__BYTE_ORDER__ == __ORDER_LITTLE_ENDIAN__, "both hashes read little-endian words");

// The three multipliers of FarmHash.
constexpr uint64_t kA = 0xC3A5C85C97CB3127, kB = 0xB492B66FBE98F273, kC = 0x9AE16A3B2F90404F;

uint64_t load(const char* bytes, size_t size = 8) {
  uint64_t word = 0;
  std::memcpy(&word, bytes, size);
  return word;
}

uint64_t right(uint64_t word, int bits) { return word >> bits | word << (64 - bits); }
uint64_t left(uint64_t word, int bits) { return right(word, 64 - bits); }
uint64_t spread(uint64_t word) { return word ^ word >> 47; }

uint64_t combine(uint64_t first, uint64_t second, uint64_t factor) {
  return spread((second ^ spread((first ^ second) * factor)) * factor) * factor;
}

uint64_t farm_up_to_16(const char* text, size_t size) {
  const uint64_t factor = kC + 2 * size;
  if (size >= 8) {
    const uint64_t head = load(text) + kC, tail = load(text + size - 8);
    return combine(right(tail, 37) * factor + head, (right(head, 25) + tail) * factor, factor);
  }
  if (size >= 4) return combine(size + (load(text, 4) << 3), load(text + size - 4, 4), factor);
  if (size == 0) return kC;
  const uint64_t front = load(text, 1) + (load(text + size / 2, 1) << 8);
  const uint64_t back = size + (load(text + size - 1, 1) << 2);
  return spread(front * kC ^ back * kA) * kC;
}

// One round mixes the first and the last 16 bytes. Above 32 bytes, a second mixes the next 16 from
// each end.
uint64_t farm_up_to_64(const char* text, size_t size) {
  const char* end = text + size;
  const uint64_t factor = kC + 2 * size;
  const uint64_t head = load(text) * (size <= 32 ? kB : kC), second = load(text + 8);
  const uint64_t tail = load(end - 8) * factor;
  const uint64_t outer = right(head + second, 43) + right(tail, 30) + load(end - 16) * kC;
  const uint64_t hash = combine(outer, head + right(second + kC, 18) + tail, factor);
  if (size <= 32) return hash;
  const uint64_t third = load(text + 16) * factor, fourth = load(text + 24);
  const uint64_t back = (outer + load(end - 32)) * factor;
  const uint64_t inner =
      right(third + fourth, 43) + right(back, 30) + (hash + load(end - 24)) * factor;
  return combine(inner, third + right(fourth + head, 18) + back, factor);
}

// What FarmHash keeps of each half of a 64-byte block.
struct Half {
  uint64_t low = 0, high = 0;

  static Half of(const char* bytes, uint64_t low_seed, uint64_t high_seed) {
    const uint64_t start = low_seed + load(bytes), last = load(bytes + 24);
    const uint64_t sum = start + load(bytes + 8) + load(bytes + 16);
    return {sum + last, right(high_seed + start + last, 21) + right(sum, 44) + start};
  }
};

uint64_t farm_long(const char* text, size_t size) {
  constexpr uint64_t kSeed = 81;
  uint64_t x = kSeed * kC + load(text), y = kSeed * kB + 113, z = spread(y * kC + 113) * kC;
  Half front, back;
  const auto absorb = [&](const char* block, uint64_t factor, uint64_t weight) {
    const uint64_t next_z =
        (right(x + y + front.low + load(block + 8), 37) * factor) ^ (back.high * weight);
    y = right(y + front.high + load(block + 48), 42) * factor + front.low * weight +
        load(block + 40);
    x = right(z + back.low, 33) * factor;
    z = next_z;
    front = Half::of(block, front.high * factor, z + back.low);
    back = Half::of(block + 32, x + back.high, y + load(block + 16));
  };
  for (size_t at = 0; at + 64 < size; at += 64) absorb(text + at, kB, 1);
  // The last 64 bytes may overlap the block before them.
  const uint64_t factor = kB + 2 * (z & 0xFF);
  back.low += (size - 1) % 64;
  front.low += back.low;
  back.low += front.low;
  absorb(text + size - 64, factor, 9);
  return combine(combine(front.low, back.low, factor) + spread(y) * kA + z,
                 combine(front.high, back.high, factor) + x, factor);
}

using SipState = std::array<uint64_t, 4>;

void sip_rounds(SipState& state, int count) {
  const auto add_rotate_xor = [&](int sum, int other, int bits) {
    state[sum] += state[other];
    state[other] = left(state[other], bits) ^ state[sum];
  };
  while (count-- > 0) {
    add_rotate_xor(0, 1, 13);
    add_rotate_xor(2, 3, 16);
    state[0] = left(state[0], 32);
    add_rotate_xor(2, 1, 17);
    add_rotate_xor(0, 3, 21);
    state[2] = left(state[2], 32);
  }
}

void sip_absorb(SipState& state, uint64_t word) {
  state[3] ^= word;
  sip_rounds(state, 2);
  state[0] ^= word;
}

}  // namespace
}  // namespace string_hashes

uint64_t farmhash(std::string_view text) {
  if (text.size() <= 16) return string_hashes::farm_up_to_16(text.data(), text.size());
  if (text.size() <= 64) return string_hashes::farm_up_to_64(text.data(), text.size());
  return string_hashes::farm_long(text.data(), text.size());
}

uint64_t siphash(std::string_view text, const std::array<uint64_t, 2>& salt) {
  using namespace string_hashes;
  SipState state{salt[0] ^ 0x736F6D6570736575, salt[1] ^ 0x646F72616E646F6D,
                 salt[0] ^ 0x6C7967656E657261, salt[1] ^ 0x7465646279746573};
  const uint64_t size_byte = uint64_t{text.size()} << 56;
  for (; text.size() >= 8; text.remove_prefix(8)) sip_absorb(state, load(text.data()));
  sip_absorb(state, size_byte | (text.empty() ? 0 : load(text.data(), text.size())));
  state[2] ^= 0xFF;
  sip_rounds(state, 4);
  return state[0] ^ state[1] ^ state[2] ^ state[3];
}

}  // namespace hotrow
