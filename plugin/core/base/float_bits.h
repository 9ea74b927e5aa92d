// Reading the bits of floats. It is all inline, because the gate does not link to the core.
#pragma once

#include <cstdint>
#include <cstring>

namespace hotrow {

template <typename To, typename From>
To reinterpret(From from) {
  To to;
  std::memcpy(&to, &from, sizeof to);
  return to;
}

// It uses masks instead of branches, so that the loops around it vectorise.
inline float from_fp16(uint16_t half) {
  const uint32_t magnitude = half & 0x7FFFu;
  const uint32_t subnormal = reinterpret<uint32_t>(static_cast<int32_t>(magnitude) * 0x1p-24f);
  const uint32_t normal = (magnitude << 13) + (magnitude >= 0x7C00 ? 224u << 23 : 112u << 23);
  const uint32_t is_small = -static_cast<uint32_t>(magnitude < 0x400);
  return reinterpret<float>((half & 0x8000u) << 16 | (subnormal & is_small) | (normal & ~is_small));
}

}  // namespace hotrow
