// SHA-256 (FIPS 180-4). checksum.h says why it does not come from a library.
#pragma once

#include <array>
#include <cstdint>
#include <string>

namespace hotrow {

class Sha256 {
 public:
  void add(const void* data, uint64_t bytes);
  // Returns the digest as 64 hexadecimal digits. Call it once, after the last `add`.
  std::string finish();

 private:
  std::array<uint32_t, 8> state_ = {0x6A09E667, 0xBB67AE85, 0x3C6EF372, 0xA54FF53A,
                                    0x510E527F, 0x9B05688C, 0x1F83D9AB, 0x5BE0CD19};
  std::array<uint8_t, 64> partial_block_;
  uint64_t total_bytes_ = 0;
};

}  // namespace hotrow
