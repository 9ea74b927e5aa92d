// The layout in which requests' rows lie end to end. collator.h describes it.
#include <algorithm>
#include <cstring>
#include <map>
#include <utility>

#include "backend/executor/collator.h"

namespace hotrow::executor {
namespace {

// A smaller batch costs no less, unless its rows are sequences.
constexpr int64_t kSmallestRowBucket = 32;
constexpr int64_t kSmallestValueBucket = 256;

template <typename Integer>
std::vector<int64_t> read_integers(const Input& input) {
  std::vector<Integer> values(input.shape[0]);
  input.copy_to(values.data(), 0, values.size() * sizeof(Integer));
  return {values.begin(), values.end()};
}

class RowCollator final : public Collator {
 public:
  explicit RowCollator(const Program& program)
      : Collator(program), has_rows_(program.inputs.size(), true) {
    for (const JaggedInput& jagged : plan_.jagged) {
      for (const size_t input : jagged.values) has_rows_[input] = false;
      has_rows_[jagged.bounds] = jagged.kind != BoundsKind::kOffsets;
    }
    counted_ = std::find(has_rows_.begin(), has_rows_.end(), true) - has_rows_.begin();
  }

  int64_t check(const Request& request) const override {
    for (size_t i = counted_; i < request.size(); ++i) {
      if (has_rows_[i]) check_equal(request, counted_, i, 0);
    }
    check_histories(request);
    const int64_t rows = rows_of(request);
    for (const JaggedInput& jagged : plan_.jagged) {
      for (const size_t input : jagged.values) check_equal(request, jagged.values[0], input, 0);
      const int64_t found = request[jagged.bounds].shape[0];
      if (jagged.kind == BoundsKind::kOffsets && found != rows + 1) {
        fail("input ", program_.inputs[jagged.bounds].name, ": found ", found,
             " offsets, expected one more than the ", rows, " rows");
      }
    }
    return rows;
  }

  void add_slices(const Request& request, std::vector<Slice>& slices) const override {
    std::vector<std::vector<int64_t>> offsets;
    for (const JaggedInput& jagged : plan_.jagged) offsets.push_back(read_offsets(request, jagged));
    const int64_t total = rows_of(request);
    for (int64_t first = 0; first < total; first += program_.max_size) {
      const int64_t rows = std::min(program_.max_size, total - first);
      Slice& slice = slices.emplace_back(Slice{&request, first, rows, rows});
      for (const auto& all : offsets) {
        slice.offsets.emplace_back(all.begin() + first, all.begin() + first + rows + 1);
      }
    }
  }

  Shape row_axes(const Request& request) const override { return {rows_of(request)}; }

  Shape set_shapes(Slices slices, Padding padding, Tensors& inputs) override {
    int64_t rows = 0;
    for (const Slice& slice : slices) rows += slice.rows;
    rows = padded_rows(rows, padding);
    const Request& example = *slices.first->request;
    for (size_t i = 0; i < example.size(); ++i) {
      inputs[i].shape = example[i].shape;
      inputs[i].shape[0] = has_rows_[i] ? rows : rows + 1;
    }
    for (size_t j = 0; j < plan_.jagged.size(); ++j) {
      const int64_t values = padded_values(slices, j, rows, padding);
      for (const size_t input : plan_.jagged[j].values) inputs[input].shape[0] = values;
      inputs[example.size() + j].shape = {rows + 1};
    }
    if (!plan_.padded.empty()) {
      const int64_t length = padded_history_length(slices, padding);
      for (const size_t input : plan_.padded) inputs[input].shape[1] = length;
      inputs.back().shape = {rows, length};
    }
    return {rows};
  }

  void fill(Slices slices, const Tensors& inputs) const override {
    const int64_t length = plan_.padded.empty() ? 0 : inputs.back().shape[1];
    const auto fill_rows = [&](const Tensor& input, auto write) {
      std::byte *const start = bytes_of(input), *next = start;
      for (const Slice& slice : slices) next = write(slice, next);
      const size_t row = bytes_from_axis(input.type, input.shape, 1);
      repeat_entry(start, row, next, start + byte_count(input));
    };
    for (size_t i = 0; i < has_rows_.size(); ++i) {
      if (!has_rows_[i]) continue;
      fill_rows(inputs[i], [&](const Slice& slice, std::byte* to) {
        return copy_rows(*slice.request, i, slice.first, slice.rows, length, to);
      });
    }
    for (size_t j = 0; j < plan_.jagged.size(); ++j) fill_jagged(slices, j, inputs);
    if (plan_.padded.empty()) return;
    fill_rows(inputs.back(), [&](const Slice& slice, std::byte* to) {
      return write_mask(*slice.request, slice.rows, length, to);
    });
  }

  std::vector<Tensors> buckets(Padding padding) const override {
    std::vector<Tensors> all;
    for (int64_t rows = 0; !program_.has_free_axes() && rows < program_.max_size;) {
      rows = padded_rows(rows + 1, padding);
      Tensors& inputs = all.emplace_back(graph_inputs());
      for (size_t i = 0; i < inputs.size(); ++i) {
        inputs[i].shape = program_.inputs[i].shape;
        inputs[i].shape[0] = rows;
      }
      if (!padding.to_buckets) break;
    }
    return all;
  }

 private:
  size_t first_fixed_axis(size_t) const override { return 1; }

  int64_t rows_of(const Request& request) const {
    if (counted_ < request.size()) return request[counted_].shape[0];
    return std::max<int64_t>(request[plan_.jagged.front().bounds].shape[0] - 1, 0);
  }

  int64_t padded_rows(int64_t rows, Padding padding) const {
    if (padding.to_buckets) {
      const int64_t bucket = bucket_for(rows, program_.has_free_axes() ? 2 : kSmallestRowBucket);
      rows = std::min(bucket, program_.max_size);
    }
    return std::max(rows, padding.fewest);
  }

  // For a given number of rows, the room for each input's values only grows. Otherwise a model with
  // many jagged inputs would seldom see the same shapes twice.
  int64_t padded_values(Slices slices, size_t jagged, int64_t rows, Padding padding) {
    int64_t values = 0;
    for (const Slice& slice : slices) {
      values += slice.offsets[jagged].back() - slice.offsets[jagged].front();
    }
    if (!padding.to_buckets) return std::max(values, padding.fewest);
    int64_t& room = room_for_values_[{jagged, rows}];
    return room = std::max(room, bucket_for(values, kSmallestValueBucket));
  }

  // The offsets are checked on this copy, because a caller can change shared memory at any time.
  std::vector<int64_t> read_offsets(const Request& request, const JaggedInput& jagged) const {
    const TensorSpec& spec = program_.inputs[jagged.bounds];
    const auto read =
        spec.type == DataType::kInt32 ? read_integers<int32_t> : read_integers<int64_t>;
    std::vector<int64_t> offsets = read(request[jagged.bounds]);
    const int64_t values = request[jagged.values[0]].shape[0];
    const std::string& values_name = program_.inputs[jagged.values[0]].name;
    if (jagged.kind == BoundsKind::kLengths) {
      int64_t end = 0;
      for (int64_t& entry : offsets) {
        const int64_t length = std::exchange(entry, end);
        end = length < 0 || length > values || end < 0 ? -1 : end + length;
      }
      if (end != values) {
        fail("input ", spec.name, ": expected lengths from 0 up that add up to the ", values,
             " values in ", values_name);
      }
    }
    if (jagged.kind != BoundsKind::kOffsets) offsets.push_back(values);
    if (offsets.front() < 0 || offsets.back() > values ||
        !std::is_sorted(offsets.begin(), offsets.end())) {
      fail("input ", spec.name, ": expected offsets that never fall, and lie within the ", values,
           " values in ", values_name);
    }
    return offsets;
  }

  // The padding's rows are empty bags, and its values lie beyond the last offset.
  void fill_jagged(Slices slices, size_t number, const Tensors& inputs) const {
    const JaggedInput& jagged = plan_.jagged[number];
    for (const size_t input : jagged.values) {
      std::byte *const start = bytes_of(inputs[input]), *next = start;
      for (const Slice& slice : slices) {
        const auto& own = slice.offsets[number];
        next = copy_rows(*slice.request, input, own.front(), own.back() - own.front(), 0, next);
      }
      const size_t size = size_of(inputs[input].type);
      if (next == start) std::memset(start, 0, std::min(size, byte_count(inputs[input])));
      std::byte* const end = start + byte_count(inputs[input]);
      repeat_entry(start, size, std::min(std::max(next, start + size), end), end);
    }
    const Tensor& offsets = inputs[has_rows_.size() + number];
    int64_t *next = static_cast<int64_t*>(offsets.data), *const end = next + offsets.shape[0];
    int64_t values = 0;
    for (const Slice& slice : slices) {
      const auto& own = slice.offsets[number];
      for (int64_t row = 0; row < slice.rows; ++row) *next++ = values + own[row] - own.front();
      values += own.back() - own.front();
    }
    std::fill(next, end, values);
  }

  // Whether each of the request's inputs has one entry for each row, and the first that does.
  std::vector<bool> has_rows_;
  size_t counted_;
  std::map<std::pair<size_t, int64_t>, int64_t> room_for_values_;
};

}  // namespace

std::unique_ptr<Collator> new_row_collator(const Program& program) {
  return std::make_unique<RowCollator>(program);
}

}  // namespace hotrow::executor
