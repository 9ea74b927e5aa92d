// A model with a dense graph. Its workers join, split and pad requests on their way to a runner.
#include <algorithm>
#include <cstring>
#include <map>
#include <mutex>

#include "backend/executor/model.h"
#include "backend/executor/nvtx.h"
#include "backend/executor/onnxruntime.h"
#include "backend/executor/runner.h"
#include "core/base/log.h"

namespace hotrow::executor {
namespace {

int64_t rows_of(const Request& request) { return request.front().shape.front(); }

size_t row_bytes(const Tensor& tensor) {
  size_t bytes = size_of(tensor.type);
  for (size_t axis = 1; axis < tensor.shape.size(); ++axis) bytes *= tensor.shape[axis];
  return bytes;
}

std::byte* row_at(const Tensor& tensor, int64_t row) {
  return static_cast<std::byte*>(tensor.data) + row * row_bytes(tensor);
}

// Padding repeats the first row, so it holds only values that the model accepts.
void fill_padding(const Tensor& input, int64_t rows) {
  const size_t size = (input.shape[0] - rows) * row_bytes(input);
  if (size == 0) return;
  std::byte* padding = row_at(input, rows);
  std::memcpy(padding, input.data, row_bytes(input));
  for (size_t done = row_bytes(input); done < size; done *= 2) {
    std::memcpy(padding + done, padding, std::min(done, size - done));
  }
}

// Consecutive rows of one request.
struct Slice {
  const Request* request;
  int64_t first, rows;
};

class GraphModel final : public Model {
 public:
  GraphModel(Program given, Tables tables, const std::vector<int>& devices)
      : Model(std::move(given), std::move(tables)) {
    if (!program().compiled) {
      onnx();  // A graph that ONNX Runtime refuses must fail now, and not at the first request.
      return;
    }
    for (const int device : devices) {
      compiled_[device] = CompiledModel::open(program(), this->tables(), device);
    }
  }

  int64_t check(const Request& request) const override {
    check_shapes(request);
    if (!program().is_batched) return program().max_size;
    for (size_t i = 1; i < request.size(); ++i) {
      if (request[i].shape[0] == rows_of(request)) continue;
      fail("inputs: found rows ", rows_of(request), " in ", program().inputs[0].name, ", ",
           request[i].shape[0], " in ", program().inputs[i].name,
           ", expected the same number in each; if the model broadcasts one input over the "
           "others, convert it with --no-independent-rows");
    }
    return rows_of(request);
  }

  bool can_join(const Request& first, const Request& other) const override {
    if (!program().is_batched) return false;
    for (size_t i = 0; i < first.size(); ++i) {
      const Shape &a = first[i].shape, &b = other[i].shape;
      if (!std::equal(a.begin() + 1, a.end(), b.begin() + 1)) return false;
    }
    return true;
  }

  std::unique_ptr<Worker> new_worker(int device) const override;

  // Beside compiled code, this is loaded only once a request needs it.
  const OnnxModel& onnx() const {
    const std::lock_guard lock(onnx_mutex_);
    if (onnx_) return *onnx_;
    if (program().compiled) {
      log_warning(
          "a request has sizes that the compiled code cannot take, so ONNX Runtime runs such "
          "requests on the CPU");
    }
    return *(onnx_ = std::make_unique<OnnxModel>(program()));
  }

 private:
  std::map<int, std::unique_ptr<CompiledModel>> compiled_;
  mutable std::mutex onnx_mutex_;
  mutable std::unique_ptr<OnnxModel> onnx_;
};

class GraphWorker final : public Worker {
 public:
  GraphWorker(const GraphModel& model, std::unique_ptr<Runner> compiled)
      : model_(model), program_(model.program()), compiled_(std::move(compiled)) {
    for (const TensorSpec& spec : program_.inputs) inputs_.push_back({spec.type, {}, nullptr});
  }

  std::vector<Tensors> run(const Batch& batch) override {
    TableVersions versions(model_.tables());
    if (!program_.is_batched) return {run_whole(*batch.front(), versions)};
    std::vector<Slice> slices;
    int64_t rows = 0;
    for (const Request* request : batch) {
      slices.push_back({request, 0, rows_of(*request)});
      rows += slices.back().rows;
    }
    if (rows == 0) return std::vector<Tensors>(batch.size(), empty_outputs());
    if (batch.size() == 1 && rows > program_.max_size) return {run_split(*batch[0], versions)};
    Tensors outputs = run_rows(slices, rows, versions);
    std::vector<Tensors> replies;
    replies.reserve(batch.size());
    for (const Slice& slice : slices) {
      for (Tensor& output : outputs) output.shape[0] = slice.rows;
      replies.push_back(outputs);
      for (Tensor& output : outputs) output.data = row_at(output, slice.rows);
    }
    return replies;
  }

  void warm_up() override {
    if (!compiled_) return;
    std::vector<int64_t> sizes{compiled_->padded_rows(1)};
    // A runner that pads has something to prepare for each padded size.
    const bool pads = program_.is_batched && compiled_->padded_rows(3) != 3;
    while (pads && sizes.back() < program_.max_size) {
      sizes.push_back(compiled_->padded_rows(sizes.back() + 1));
    }
    // The largest comes first, so that the others fit into the memory that it takes.
    std::for_each(sizes.rbegin(), sizes.rend(), [&](int64_t rows) { run_zeros(rows); });
  }

 private:
  // Does nothing if an axis other than the batch is free, since its size would be a guess.
  void run_zeros(int64_t rows) {
    for (size_t i = 0; i < inputs_.size(); ++i) {
      Shape& shape = inputs_[i].shape = program_.inputs[i].shape;
      if (program_.is_batched) shape[0] = rows;
      if (std::count(shape.begin(), shape.end(), kDynamic) > 0) return;
    }
    if (!all_hold(program_.compiled->guards, inputs_)) return;
    compiled_->place(inputs_);
    for (const Tensor& input : inputs_) std::memset(input.data, 0, byte_count(input));
    TableVersions versions(model_.tables());
    compiled_->run(inputs_, 0, versions);
  }

  Tensors run_whole(const Request& request, TableVersions& versions) {
    for (size_t i = 0; i < inputs_.size(); ++i) inputs_[i].shape = request[i].shape;
    Runner& runner = compiled_takes_inputs() ? *compiled_ : onnx_runner();
    runner.place(inputs_);
    for (size_t i = 0; i < inputs_.size(); ++i) {
      request[i].copy_to(inputs_[i].data, 0, byte_count(inputs_[i]));
    }
    return without_flags(runner.run(inputs_, 0, versions));
  }

  // The outputs may have more than `rows` rows.
  Tensors run_rows(const std::vector<Slice>& slices, int64_t rows, TableVersions& versions) {
    Runner& runner = runner_for(*slices.front().request, rows);
    gather(runner, slices, rows);
    const NvtxRange range("hotrow: compute");
    const int64_t padded_rows = inputs_.front().shape[0];
    Tensors outputs = runner.run(inputs_, rows, versions);
    // The padding's lookups were skipped, which may have caused the fault. This run has them.
    if (rows < padded_rows && fault_in(outputs)) {
      outputs = runner.run(inputs_, padded_rows, versions);
    }
    outputs = without_flags(std::move(outputs));
    for (size_t i = 0; i < outputs.size(); ++i) {
      if (!outputs[i].shape.empty() && outputs[i].shape[0] == padded_rows) continue;
      fail("output ", program_.outputs[i].name, " has shape ", describe(outputs[i].shape),
           " for a batch of ", padded_rows, " rows, so this model cannot be batched");
    }
    return outputs;
  }

  // Also sets the inputs' shapes, with the padding that the chosen runner needs.
  Runner& runner_for(const Request& example, int64_t rows) {
    const auto set_shapes = [&](int64_t first_axis) {
      for (size_t i = 0; i < inputs_.size(); ++i) {
        inputs_[i].shape = example[i].shape;
        inputs_[i].shape[0] = first_axis;
      }
    };
    if (compiled_) set_shapes(compiled_->padded_rows(rows));
    if (compiled_takes_inputs()) return *compiled_;
    set_shapes(rows);
    return onnx_runner();
  }

  void gather(Runner& runner, const std::vector<Slice>& slices, int64_t rows) {
    const NvtxRange range("hotrow: gather inputs");
    runner.place(inputs_);
    for (size_t i = 0; i < inputs_.size(); ++i) {
      const size_t bytes = row_bytes(inputs_[i]);
      auto* next = static_cast<std::byte*>(inputs_[i].data);
      for (const Slice& slice : slices) {
        (*slice.request)[i].copy_to(next, slice.first * bytes, slice.rows * bytes);
        next += slice.rows * bytes;
      }
      fill_padding(inputs_[i], rows);
    }
  }

  Tensors run_split(const Request& request, TableVersions& versions) {
    const int64_t total = rows_of(request);
    Tensors whole;
    for (int64_t first = 0; first < total; first += program_.max_size) {
      const int64_t rows = std::min(program_.max_size, total - first);
      const Tensors part = run_rows({{&request, first, rows}}, rows, versions);
      if (first == 0) {
        whole = part;
        for (Tensor& output : whole) output.shape[0] = total;
        pack_into(split_outputs_.reserve(packed_size(whole)), whole);
      }
      for (size_t i = 0; i < whole.size(); ++i) {
        if (row_bytes(part[i]) != row_bytes(whole[i])) {
          fail("the rows of output ", program_.outputs[i].name, " differ in size");
        }
        std::memcpy(row_at(whole[i], first), part[i].data, rows * row_bytes(part[i]));
      }
    }
    return whole;
  }

  Tensors empty_outputs() const {
    Tensors outputs;
    for (const TensorSpec& spec : program_.outputs) {
      Shape& shape = outputs.emplace_back(Tensor{spec.type, spec.shape, nullptr}).shape;
      std::replace(shape.begin(), shape.end(), kDynamic, int64_t{0});
    }
    return outputs;
  }

  const std::string* fault_in(const Tensors& outputs) const {
    const size_t own = program_.outputs.size();
    for (size_t i = own; i < outputs.size(); ++i) {
      if (*static_cast<const uint8_t*>(outputs[i].data)) return &program_.compiled->faults[i - own];
    }
    return nullptr;
  }

  Tensors without_flags(Tensors outputs) const {
    if (const std::string* fault = fault_in(outputs)) fail(*fault);
    outputs.resize(program_.outputs.size());
    return outputs;
  }

  bool compiled_takes_inputs() const {
    return compiled_ && all_hold(program_.compiled->guards, inputs_);
  }

  Runner& onnx_runner() {
    if (!onnx_) {
      onnx_ = std::make_unique<CpuRunner>(model_.onnx().new_session(), program_.onnx->lookups);
    }
    return *onnx_;
  }

  const GraphModel& model_;
  const Program& program_;
  std::unique_ptr<Runner> compiled_, onnx_;
  Tensors inputs_;
  HostBuffer split_outputs_;
};

std::unique_ptr<Worker> GraphModel::new_worker(int device) const {
  return std::make_unique<GraphWorker>(
      *this, program().compiled ? compiled_.at(device)->new_runner() : nullptr);
}

}  // namespace

std::unique_ptr<Model> open_graph_model(Program program, Tables tables,
                                        const std::vector<int>& devices) {
  return std::make_unique<GraphModel>(std::move(program), std::move(tables), devices);
}

}  // namespace hotrow::executor
