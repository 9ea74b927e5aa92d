// Lookups on the CPU.
#include <algorithm>

#include "core/host_table.h"
#include "core/parallel.h"

namespace hotrow {
namespace {

// Keys whose cache misses overlap; about what a core can have outstanding.
constexpr uint64_t kBatch = 32;
constexpr uint64_t kCacheLine = 64;
// Past this the hardware prefetcher has picked the row up.
constexpr uint64_t kRowPrefetchBytes = 512;
// Enough work to repay starting a thread.
constexpr uint64_t kTaskBytes = 2 << 20;

uint64_t keys_per_task(RowFormat format) { return kTaskBytes / (format.bytes() + 2 * kCacheLine); }

}  // namespace

// Calls visit(i, row) for each key in order, with null for an absent key. A batch's index reads are
// all started before the first is needed, and so are its row reads.
template <typename Visit>
void HostTable::visit_rows(const int64_t* keys, uint64_t count, Visit visit) const {
  const IndexView view = index();
  const std::byte* const base = rows();
  const uint64_t row_bytes = format_.bytes();
  const auto key_at = [&](uint64_t i) {
    return keys_are_32_bit_ ? signed_key32(keys[i]) : keys[i];
  };
  for (uint64_t i = 0; i < std::min(kBatch, count); ++i) view.prefetch(key_at(i));
  for (uint64_t first = 0; first < count; first += kBatch) {
    const uint64_t last = std::min(first + kBatch, count);
    const std::byte* found[kBatch];
    for (uint64_t i = first; i < last; ++i) {
      if (i + kBatch < count) view.prefetch(key_at(i + kBatch));
      const IndexEntry* entry = view.find(key_at(i));
      const std::byte* row = entry ? base + entry->location * row_bytes : nullptr;
      for (uint64_t at = 0; row && at < std::min(row_bytes, kRowPrefetchBytes); at += kCacheLine) {
        __builtin_prefetch(row + at);
      }
      found[i - first] = row;
    }
    for (uint64_t i = first; i < last; ++i) visit(i, found[i - first]);
  }
}

void HostTable::lookup(const int64_t* keys, uint64_t count, float default_value, float* out) const {
  const uint64_t step = keys_per_task(format_);
  parallel_for((count + step - 1) / step, [&](uint64_t task, bool) {
    const uint64_t first = task * step;
    visit_rows(keys + first, std::min(step, count - first), [&](uint64_t i, const std::byte* row) {
      float* values = out + (first + i) * format_.width;
      if (row) {
        decode_row(format_, row, values);
      } else {
        std::fill_n(values, format_.width, default_value);
      }
    });
  });
}

void HostTable::pool(const int64_t* keys, uint64_t count, const Pooling& pooling,
                     float default_value, float* out) const {
  const uint64_t bags = pooling.bags;
  const uint64_t step = std::max<uint64_t>(1, keys_per_task(format_) * bags / (count + bags + 1));
  parallel_for((bags + step - 1) / step, [&](uint64_t task, bool) {
    std::vector<float> values(format_.width);
    for (uint64_t bag = task * step; bag < std::min(bags, (task + 1) * step); ++bag) {
      const Pooling::Range range = pooling.range(bag, count);
      float* sums = out + bag * format_.width;
      std::fill_n(sums, format_.width, 0.0f);
      float total = 0;
      const auto add = [&](uint64_t i, const std::byte* row) {
        if (!pooling.is_member(keys[range.begin + i])) return;
        const float weight = pooling.weights ? pooling.weights[range.begin + i] : 1;
        if (row) decode_row(format_, row, values.data());
        for (uint32_t column = 0; column < format_.width; ++column) {
          sums[column] += weight * (row ? values[column] : default_value);
        }
        total += pooling.share(weight);
      };
      if (range.begin < range.end) visit_rows(keys + range.begin, range.end - range.begin, add);
      for (uint32_t column = 0; column < format_.width; ++column) {
        sums[column] = pooling.finish(sums[column], total);
      }
    }
  });
}

}  // namespace hotrow
