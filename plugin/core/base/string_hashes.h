// The hash functions behind TensorFlow's string buckets. Stored tables depend on every bit.
#pragma once

#include <array>
#include <cstdint>
#include <string_view>

#include "core/base/error.h"

namespace hotrow {

// FarmHash's Fingerprint64, as in tf.strings.to_hash_bucket_fast.
HOTROW_API uint64_t farmhash(std::string_view text);

// SipHash-2-4, as in tf.strings.to_hash_bucket_strong.
HOTROW_API uint64_t siphash(std::string_view text, const std::array<uint64_t, 2>& salt);

}  // namespace hotrow
