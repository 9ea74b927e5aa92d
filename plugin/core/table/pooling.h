#pragma once

#include <cmath>
#include <cstdint>

#include "core/base/error.h"

namespace hotrow {

enum class Combiner : uint8_t { kNone, kSum, kMean, kSqrtn };

// How keys are grouped into bags, each of which is pooled into one row. The pointers refer to the
// same kind of memory as the keys: host or device.
struct Pooling {
  Combiner combiner = Combiner::kNone;
  bool has_padding = false;
  int64_t padding_key = 0;  // With has_padding, this key is left out of every bag.
  int64_t bags = 0;
  const int64_t* offsets = nullptr;  // Has bags + 1 entries, or is null for equal bags.
  const float* weights = nullptr;    // Has one for each key, or is null for all ones.

  struct Range {
    int64_t begin, end;
  };

  // Offsets on a GPU cannot be checked without a sync, so they are clamped to the keys.
  HOTROW_HOST_DEVICE Range range(int64_t bag, int64_t keys) const {
    if (!offsets) return {bag * (keys / bags), (bag + 1) * (keys / bags)};
    const int64_t begin = offsets[bag], end = offsets[bag + 1];
    return {begin < 0 ? 0 : begin, end > keys ? keys : end};
  }

  HOTROW_HOST_DEVICE bool is_member(int64_t key) const {
    return !has_padding || key != padding_key;
  }

  // What a key of this weight adds to the total by which the bag's sum is normalised.
  HOTROW_HOST_DEVICE float share(float weight) const {
    return combiner == Combiner::kSqrtn ? weight * weight : weight;
  }

  // As with TensorFlow's combiners, a bag whose total is zero gives zeros.
  HOTROW_HOST_DEVICE float finish(float weighted_sum, float total) const {
    if (combiner == Combiner::kSum) return weighted_sum;
    if (total == 0) return 0;
    return weighted_sum / (combiner == Combiner::kMean ? total : sqrtf(total));
  }
};

}  // namespace hotrow
