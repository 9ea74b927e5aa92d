// A collator lays requests out as the inputs of one batch. There are two layouts.
//
// Rows: the requests' rows lie end to end along the first axis of every input. The values of a
// jagged input lie end to end too, and a further input has the offset of each row's bag.
//
// Groups: each request has shared inputs, such as a user's, and any number of candidates. The
// candidates are cut into groups of one size, which lie end to end along a new leading axis. The
// shared inputs have one entry for each request along theirs, and a last input gives each group's
// request.
//
// In both, histories of different lengths may be padded to one, with a mask as a further input.
// graph_surgery/passes/batching/plan.py chooses the layout, and rewrites the graph to take it.
//
// All padding repeats values of a request, so it holds nothing that the model would refuse.
#pragma once

#include "backend/executor/program.h"

namespace hotrow::executor {

// Consecutive rows or candidates of one request, no more than fit a batch.
struct Slice {
  const Request* request;
  int64_t first, rows;
  // The room that it takes in a batch, in the unit of Program::max_size.
  int64_t size;
  // Its place along the first axis, in a request of the form [users, candidates].
  int64_t user = 0;
  // For each jagged input: where each row's values start in the request, and where the last end.
  std::vector<std::vector<int64_t>> offsets{};
};

struct Slices {
  const Slice *first, *last;

  const Slice* begin() const { return first; }
  const Slice* end() const { return last; }
  int64_t count() const { return last - first; }
};

// How a runner wants its batches padded.
struct Padding {
  // Compiled code often has a guard against an axis of size 1.
  int64_t fewest = 1;
  bool is_for_compiled_code = false;
  // A CUDA graph has fixed shapes, so sizes are rounded up to a few buckets that recur.
  bool to_buckets = false;
};

// Each worker has its own. The const methods may be called from any thread.
class Collator {
 public:
  // Returns null if the program's requests run alone and whole.
  static std::unique_ptr<Collator> of(const Program& program);
  virtual ~Collator() = default;

  // Fails if the inputs' sizes disagree, and otherwise returns the sum of its slices' sizes.
  virtual int64_t check(const Request& request) const = 0;
  bool can_join(const Request& first, const Request& other) const;
  virtual void add_slices(const Request& request, std::vector<Slice>& slices) const = 0;
  // The axes of a request's outputs that count its rows.
  virtual Shape row_axes(const Request& request) const = 0;

  // Sets the shapes of the graph's inputs, and returns the axes of its outputs that count rows.
  // Along those, each slice's results start at the sum of the earlier slices' sizes.
  virtual Shape set_shapes(Slices slices, Padding padding, Tensors& inputs) = 0;
  virtual void fill(Slices slices, const Tensors& inputs) const = 0;
  // Returns the inputs of every batch that can occur, or none if they are too many to list.
  virtual std::vector<Tensors> buckets(Padding padding) const = 0;

  // The graph's inputs, without shapes.
  Tensors graph_inputs() const;

 protected:
  explicit Collator(const Program& program) : program_(program), plan_(program.plan) {}

  // The first axis of an input that must be the same in all requests of a batch.
  virtual size_t first_fixed_axis(size_t input) const = 0;

  // Rounds up to a power of two or, where that would waste much time, to a size in between.
  static int64_t bucket_for(int64_t size, int64_t smallest);
  // Fails unless the two inputs have the same size along an axis.
  void check_equal(const Request& request, size_t a, size_t b, size_t axis) const;

  // These handle the second axis of the histories, and do nothing if the plan pads none.
  void check_histories(const Request& request) const;
  int64_t padded_history_length(Slices slices, Padding padding) const;
  // Copies `rows` entries along the first axis to `to`, and returns the end of what it wrote.
  std::byte* copy_rows(const Request& request, size_t input, int64_t first, int64_t rows,
                       int64_t history_length, std::byte* to) const;
  std::byte* write_mask(const Request& request, int64_t rows, int64_t history_length,
                        std::byte* to) const;

  const Program& program_;
  const BatchPlan& plan_;
};

// Fills the bytes from `from` to `end` with copies of the `size` bytes at `entry`.
void repeat_entry(const std::byte* entry, size_t size, std::byte* from, std::byte* end);

std::unique_ptr<Collator> new_row_collator(const Program& program);
std::unique_ptr<Collator> new_group_collator(const Program& program);

}  // namespace hotrow::executor
