// The layout in which requests' candidates lie end to end in groups. collator.h describes it.
#include <algorithm>

#include "backend/executor/collator.h"

namespace hotrow::executor {
namespace {

class GroupCollator final : public Collator {
 public:
  explicit GroupCollator(const Program& program)
      : Collator(program),
        axis_(plan_.candidate_axis),
        group_size_(plan_.is_stacked ? plan_.group_size : 1),
        most_rows_(program.max_size / group_size_ * group_size_) {
    while (plan_.is_shared(counted_)) ++counted_;
  }

  int64_t check(const Request& request) const override {
    for (size_t i = 0; i < request.size(); ++i) {
      if (axis_ > 0) check_equal(request, counted_, i, 0);
      if (!plan_.is_shared(i)) check_equal(request, counted_, i, axis_);
    }
    check_histories(request);
    const int64_t candidates = request[counted_].shape[axis_];
    if (candidates > plan_.most_candidates) {
      fail("inputs: found ", candidates, " candidates, expected at most ", plan_.most_candidates);
    }
    return users_of(request) * in_whole_groups(candidates);
  }

  void add_slices(const Request& request, std::vector<Slice>& slices) const override {
    const int64_t total = request[counted_].shape[axis_];
    for (int64_t user = 0; total > 0 && user < users_of(request); ++user) {
      for (int64_t first = 0; first < total; first += most_rows_) {
        const int64_t rows = std::min(most_rows_, total - first);
        slices.push_back({&request, first, rows, in_whole_groups(rows), user});
      }
    }
  }

  Shape row_axes(const Request& request) const override {
    const Shape& shape = request[counted_].shape;
    return {shape.begin(), shape.begin() + axis_ + 1};
  }

  Shape set_shapes(Slices slices, Padding padding, Tensors& inputs) override {
    const Request& example = *slices.first->request;
    for (size_t i = 0; i < example.size(); ++i) inputs[i].shape = example[i].shape;
    int64_t size = 0;
    for (const Slice& slice : slices) size += slice.size;
    Sizes sizes = padded_sizes(slices.count(), size, padding);
    // Only compiled code depends on the size of a group, so a lone request can otherwise be one.
    if (slices.count() == 1 && !padding.is_for_compiled_code) sizes = {1, 1, slices.first->rows};
    return arrange(sizes, padded_history_length(slices, padding), inputs);
  }

  void fill(Slices slices, const Tensors& inputs) const override {
    const size_t own = program_.inputs.size();
    const int64_t length = plan_.padded.empty() ? 0 : inputs[own].shape.back();
    const auto fill_requests = [&](const Tensor& input, auto write) {
      std::byte *const start = bytes_of(input), *next = start;
      for (const Slice& slice : slices) next = write(slice, next);
      repeat_entry(start, (next - start) / slices.count(), next, start + byte_count(input));
    };
    for (size_t i = 0; i < own; ++i) {
      if (!plan_.is_shared(i)) {
        fill_candidates(slices, i, inputs[i]);
        continue;
      }
      fill_requests(inputs[i], [&](const Slice& slice, std::byte* to) {
        return copy_rows(*slice.request, i, slice.user, 1, length, to);
      });
    }
    if (!plan_.padded.empty()) {
      fill_requests(inputs[own], [&](const Slice& slice, std::byte* to) {
        return write_mask(*slice.request, 1, length, to);
      });
    }
    if (plan_.is_stacked) fill_index(slices, inputs.back());
  }

  std::vector<Tensors> buckets(Padding padding) const override {
    std::vector<Tensors> all;
    for (int64_t size = 0; !program_.has_free_axes() && size < most_rows_;) {
      const Sizes next = padded_sizes(1, size + group_size_, padding);
      for (int64_t requests = 0; requests < next.groups;) {
        const Sizes sizes = padded_sizes(requests + 1, size + group_size_, padding);
        Tensors& inputs = all.emplace_back(graph_inputs());
        for (size_t i = 0; i < program_.inputs.size(); ++i)
          inputs[i].shape = program_.inputs[i].shape;
        arrange(sizes, 0, inputs);
        if (!padding.to_buckets) return all;
        requests = sizes.requests;
      }
      size = next.groups * next.group_size;
    }
    return all;
  }

 private:
  struct Sizes {
    int64_t requests, groups, group_size;
  };

  size_t first_fixed_axis(size_t input) const override {
    return plan_.is_shared(input) ? 1 : axis_ + 1;
  }

  int64_t users_of(const Request& request) const { return axis_ ? request[counted_].shape[0] : 1; }

  int64_t in_whole_groups(int64_t rows) const {
    return (rows + group_size_ - 1) / group_size_ * group_size_;
  }

  Sizes padded_sizes(int64_t requests, int64_t size, Padding padding) const {
    if (padding.to_buckets) size = std::min(bucket_for(size, plan_.group_size), most_rows_);
    if (!plan_.is_stacked) return {1, 1, std::max(size, padding.fewest)};
    const int64_t groups = std::max(size / group_size_, padding.fewest);
    if (padding.to_buckets) requests = std::min(bucket_for(requests, 1), groups);
    return {std::max(requests, padding.fewest), groups, group_size_};
  }

  // Turns the shapes of one request's inputs into those of the batch.
  Shape arrange(Sizes sizes, int64_t history_length, Tensors& inputs) const {
    const size_t own = program_.inputs.size();
    for (size_t i = 0; i < own; ++i) {
      Shape& shape = inputs[i].shape;
      shape[0] = 1;
      if (!plan_.is_shared(i)) shape[axis_] = sizes.group_size;
      if (plan_.is_padded(i)) shape[1] = history_length;
      if (plan_.is_stacked) {
        shape.insert(shape.begin(), plan_.is_shared(i) ? sizes.requests : sizes.groups);
      }
    }
    if (!plan_.padded.empty()) inputs[own].shape = {sizes.requests, 1, history_length};
    if (plan_.is_stacked) inputs.back().shape = {sizes.groups};
    const Shape& shape = inputs[counted_].shape;
    return {shape.begin(), shape.begin() + plan_.is_stacked + axis_ + 1};
  }

  void fill_candidates(Slices slices, size_t input, const Tensor& tensor) const {
    std::byte *const start = bytes_of(tensor), *const end = start + byte_count(tensor),
                     *next = start;
    const size_t row = bytes_from_axis(tensor.type, tensor.shape, plan_.is_stacked + axis_ + 1);
    for (const Slice& slice : slices) {
      const Input& from = (*slice.request)[input];
      const int64_t first = slice.user * from.shape[axis_] + slice.first;
      from.copy_to(next, first * row, slice.rows * row);
      std::byte* const own_end = next + std::min<size_t>(slice.size * row, end - next);
      repeat_entry(next, row, next + slice.rows * row, own_end);
      next = own_end;
    }
    repeat_entry(start, row, next, end);
  }

  // The groups of padding repeat a candidate of the first request, so they belong to that request.
  void fill_index(Slices slices, const Tensor& index) const {
    int64_t *next = static_cast<int64_t*>(index.data), *const end = next + index.shape[0];
    for (const Slice& slice : slices) {
      const int64_t groups = std::min(slice.size / group_size_, end - next);
      next = std::fill_n(next, groups, &slice - slices.first);
    }
    std::fill(next, end, 0);
  }

  const size_t axis_;
  const int64_t group_size_, most_rows_;
  // The first input that has candidates.
  size_t counted_ = 0;
};

}  // namespace

std::unique_ptr<Collator> new_group_collator(const Program& program) {
  return std::make_unique<GroupCollator>(program);
}

}  // namespace hotrow::executor
