#include "backend/executor/collator.h"

#include <algorithm>
#include <cstring>

namespace hotrow::executor {
namespace {

constexpr int64_t kLargestCoarseBucket = 256;
// Histories share a batch if both are short, or if neither is many times as long as the other.
constexpr int64_t kShortHistory = 64, kLargestLengthRatio = 4;
constexpr int64_t kSmallestLengthBucket = 8;

}  // namespace

std::unique_ptr<Collator> Collator::of(const Program& program) {
  if (program.plan.layout == Layout::kWhole) return nullptr;
  return (program.plan.layout == Layout::kRows ? new_row_collator : new_group_collator)(program);
}

bool Collator::can_join(const Request& first, const Request& other) const {
  if (plan_.layout == Layout::kGroups && !plan_.is_stacked) return false;
  for (size_t i = 0; i < first.size(); ++i) {
    const Shape &a = first[i].shape, &b = other[i].shape;
    size_t axis = first_fixed_axis(i);
    if (plan_.is_padded(i)) {
      const auto [shorter, longer] = std::minmax(a[1], b[1]);
      // An empty history has no value that its padding could repeat.
      if (shorter == 0 && longer > 0) return false;
      if (longer > std::max(kShortHistory, kLargestLengthRatio * shorter)) return false;
      axis = 2;
    }
    if (!std::equal(a.begin() + axis, a.end(), b.begin() + axis)) return false;
  }
  return true;
}

Tensors Collator::graph_inputs() const {
  Tensors inputs;
  for (const TensorSpec& spec : program_.inputs) inputs.push_back({spec.type, {}, nullptr});
  inputs.insert(inputs.end(), plan_.jagged.size(), {DataType::kInt64, {}, nullptr});
  if (!plan_.padded.empty()) inputs.push_back({DataType::kBool, {}, nullptr});
  if (plan_.is_stacked) inputs.push_back({DataType::kInt64, {}, nullptr});
  return inputs;
}

int64_t Collator::bucket_for(int64_t size, int64_t smallest) {
  int64_t bucket = smallest;
  while (bucket < size) bucket *= 2;
  return bucket > kLargestCoarseBucket && bucket / 4 * 3 >= size ? bucket / 4 * 3 : bucket;
}

void Collator::check_equal(const Request& request, size_t a, size_t b, size_t axis) const {
  const int64_t first = request[a].shape[axis], second = request[b].shape[axis];
  if (first == second) return;
  const std::string &one = program_.inputs[a].name, &other = program_.inputs[b].name;
  if (axis > 0) {
    fail("inputs: found ", first, " entries along axis ", axis, " of ", one, " and ", second,
         " in ", other, ", expected the same number in each");
  }
  fail("inputs: found rows ", first, " in ", one, ", ", second, " in ", other,
       ", expected the same number in each; if the model broadcasts one input over the others, "
       "convert it with --shared or --no-independent-rows");
}

void Collator::check_histories(const Request& request) const {
  for (const size_t input : plan_.padded) check_equal(request, plan_.padded.front(), input, 1);
}

int64_t Collator::padded_history_length(Slices slices, Padding padding) const {
  if (plan_.padded.empty()) return 0;
  int64_t longest = 0;
  for (const Slice& slice : slices) {
    longest = std::max(longest, (*slice.request)[plan_.padded.front()].shape[1]);
  }
  if (longest == 0) return 0;
  return padding.to_buckets ? bucket_for(longest, kSmallestLengthBucket)
                            : std::max(longest, padding.fewest);
}

std::byte* Collator::copy_rows(const Request& request, size_t input, int64_t first, int64_t rows,
                               int64_t history_length, std::byte* to) const {
  const Input& from = request[input];
  const DataType type = program_.inputs[input].type;
  const size_t row = bytes_from_axis(type, from.shape, 1);
  if (!plan_.is_padded(input) || from.shape[1] == history_length) {
    from.copy_to(to, first * row, rows * row);
    return to + rows * row;
  }
  const size_t entry = bytes_from_axis(type, from.shape, 2);
  for (int64_t i = first; i < first + rows; ++i, to += history_length * entry) {
    from.copy_to(to, i * row, row);
    repeat_entry(to, entry, to + row, to + history_length * entry);
  }
  return to;
}

std::byte* Collator::write_mask(const Request& request, int64_t rows, int64_t history_length,
                                std::byte* to) const {
  const int64_t present = request[plan_.padded.front()].shape[1];
  for (int64_t row = 0; row < rows; ++row, to += history_length) {
    std::memset(to, 1, present);
    std::memset(to + present, 0, history_length - present);
  }
  return to;
}

void repeat_entry(const std::byte* entry, size_t size, std::byte* from, std::byte* end) {
  const size_t total = end - from;
  if (total == 0) return;
  std::memcpy(from, entry, size);
  for (size_t done = size; done < total; done *= 2) {
    std::memcpy(from + done, from, std::min(done, total - done));
  }
}

}  // namespace hotrow::executor
