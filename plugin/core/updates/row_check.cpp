#include "core/updates/row_check.h"

#include <cmath>
#include <vector>

namespace hotrow {
namespace {

// A table with this default value uses it to tell the graph that a key is absent. It is
// UNKNOWN_MARK in graph_surgery/passes/tables.py.
constexpr float kAbsentKeyMarker = -32768;

// There is no early exit, so that the compiler can vectorise the loop.
template <typename Test>
bool any_value(const float* row, uint32_t width, Test test) {
  uint32_t matches = 0;
  for (uint32_t column = 0; column < width; ++column) matches += test(row[column]);
  return matches > 0;
}

}  // namespace

void check_rows(const TableConfig& config, const int64_t* keys, const float* rows, uint64_t count) {
  const RowFormat format = config.format;
  std::vector<std::byte> encoded(format.bytes());
  std::vector<float> rounded(format.width);
  for (uint64_t i = 0; i < count; ++i) {
    const float* row = rows + i * format.width;
    if (any_value(row, format.width, [](float value) { return !std::isfinite(value); })) {
      fail("the row of key ", keys[i], " holds NaN or infinity, which would spoil every score ",
           "that uses it");
    }
    if (format.storage != Storage::kFp32) {
      if (!encode_row(format, row, encoded.data())) fail_to_encode(format, concat("key ", keys[i]));
      decode_row(format, encoded.data(), rounded.data());
      row = rounded.data();
    }
    if (config.default_value == kAbsentKeyMarker &&
        any_value(row, format.width, [](float value) { return value == kAbsentKeyMarker; })) {
      fail("the row of key ", keys[i], " would be stored with the value ", kAbsentKeyMarker,
           ", which in this table marks an absent key");
    }
  }
}

}  // namespace hotrow
