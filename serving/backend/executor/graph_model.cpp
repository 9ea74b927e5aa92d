// A model with a dense graph. Its workers join, split and pad requests on their way to a runner.
#include <algorithm>
#include <cstring>
#include <map>
#include <set>

#include "backend/executor/collator.h"
#include "backend/executor/model.h"
#include "backend/executor/nvtx.h"
#include "backend/executor/runner.h"
#include "core/lookup/read_transaction.h"

namespace hotrow::executor {
namespace {

class GraphModel final : public Model {
 public:
  GraphModel(Program given, StoredWeights stored, Tables tables, const std::vector<int>& devices)
      : Model(std::move(given), std::move(tables)), collator_(Collator::of(program())) {
    const auto weights = std::make_shared<const Weights>(program(), std::move(stored));
    for (const int device : devices) {
      if (!program().compiled) break;
      compiled_[device] = CompiledModel::open(program(), this->tables(), *weights, device);
    }
    std::vector<std::shared_ptr<HostTable>> hosts;
    for (const Table& table : this->tables()) hosts.push_back(table.host);
    releases_ = std::make_unique<ReleaseFollower>(this->tables().at(0).config.path, hosts,
                                                  weights_source(weights));
  }

  int64_t check(const Request& request) const override {
    check_shapes(request);
    return collator_ ? collator_->check(request) : program().max_size;
  }

  bool can_join(const Request& first, const Request& other) const override {
    return collator_ && collator_->can_join(first, other);
  }

  std::unique_ptr<Worker> new_worker(int device) const override;

 private:
  bool uses_gpu() const { return !compiled_.empty() && compiled_.begin()->first != kCpu; }

  WeightsSource weights_source(const SharedWeights& first) {
    WeightsSource source{{program().weights_id, first}, {}, {}, false, program().is_draft};
    if (program().prepared_folder.empty()) return source;
    source.load = [this](const std::string& id) {
      const SharedWeights weights = Weights::find_prepared(program(), id);
      for (auto& [device, compiled] : compiled_) {
        if (weights) compiled->stage(*weights);
      }
      return weights;
    };
    if (!uses_gpu()) return source;
    source.overwrite = [this] {
      for (auto& [device, compiled] : compiled_) compiled->overwrite_with_staged();
    };
    return source;
  }

  const std::unique_ptr<const Collator> collator_;
  std::map<int, std::unique_ptr<CompiledModel>> compiled_;
  // It comes last, because its thread uses the others.
  std::unique_ptr<ReleaseFollower> releases_;
};

class GraphWorker final : public Worker {
 public:
  GraphWorker(const GraphModel& model, std::unique_ptr<Runner> compiled, ReleaseFollower& releases,
              bool uses_gpu)
      : model_(model),
        program_(model.program()),
        collator_(Collator::of(program_)),
        compiled_(std::move(compiled)),
        transaction_(releases, uses_gpu) {
    if (collator_) {
      inputs_ = collator_->graph_inputs();
      return;
    }
    for (const TensorSpec& spec : program_.inputs) {
      inputs_.push_back({spec.type, spec.shape, nullptr});
    }
  }

  std::vector<Tensors> run(const Batch& batch) override {
    std::vector<Tensors> replies;
    in_one_version([&] { replies = run_batch(batch); });
    return replies;
  }

  std::optional<uint64_t> version() const override { return version_; }

  void warm_up() override {
    in_one_version([] {});  // A model that starts during a release is not ready until it has it.
    run_each_size();
  }

 private:
  template <typename Work>
  void in_one_version(Work work) {
    version_ = transaction_.run([&](const DenseWeights& weights) {
      if (weights_ != weights.loaded) {
        weights_ = std::static_pointer_cast<const Weights>(weights.loaded);
      }
      work();
    });
  }

  std::vector<Tensors> run_batch(const Batch& batch) {
    if (!collator_) return {run_whole(*batch.front())};
    slices_.clear();
    for (const Request* request : batch) collator_->add_slices(*request, slices_);
    const Slices all{slices_.data(), slices_.data() + slices_.size()};
    // Where each request is one slice of one run, its reply can point into that run's outputs.
    const auto same_request = [](const Slice& a, const Slice& b) { return a.request == b.request; };
    const bool is_in_place = all.count() > 0 && next_run(all).last == all.last &&
                             std::adjacent_find(all.first, all.last, same_request) == all.last;
    Tensors rows = is_in_place ? run_slices(all) : run_and_assemble(all);

    std::vector<Tensors> replies;
    replies.reserve(batch.size());
    const Slice* slice = all.first;
    for (const Request* request : batch) {
      const Shape axes = collator_->row_axes(*request);
      int64_t room = element_count(axes);
      if (is_in_place && room > 0) room = slice++->size;
      Tensors& reply = replies.emplace_back(rows);
      for (size_t i = 0; i < rows.size(); ++i) {
        reply[i].shape.insert(reply[i].shape.begin(), axes.begin(), axes.end());
        rows[i].data = bytes_of(rows[i]) + room * byte_count(rows[i]);
      }
    }
    return replies;
  }

  void run_each_size() {
    if (!compiled_) return;
    if (!collator_) {
      // The size of a free axis would be a guess.
      if (!program_.has_free_axes()) run_zeros(inputs_);
      return;
    }
    std::set<std::vector<Shape>> done;
    for (const int64_t fewest : kFewest) {
      std::vector<Tensors> buckets = collator_->buckets(compiled_padding(fewest));
      // The largest comes first, so that the others fit into the memory that it takes.
      std::for_each(buckets.rbegin(), buckets.rend(), [&](Tensors& inputs) {
        std::vector<Shape> shapes;
        for (const Tensor& input : inputs) shapes.push_back(input.shape);
        if (done.insert(shapes).second) run_zeros(inputs);
      });
    }
  }

  // An axis is padded to 2 only if the compiled code has a guard against 1.
  static constexpr int64_t kFewest[] = {1, 2};

  Padding compiled_padding(int64_t fewest) const {
    return {fewest, true, compiled_->replays_graphs()};
  }

  void run_zeros(Tensors& inputs) {
    if (!all_hold(program_.compiled->guards, inputs)) return;
    compiled_->place(inputs);
    for (const Tensor& input : inputs) std::memset(input.data, 0, byte_count(input));
    in_one_version([&] { compiled_->run(inputs, 0, weights_); });
  }

  Tensors run_whole(const Request& request) {
    for (size_t i = 0; i < inputs_.size(); ++i) inputs_[i].shape = request[i].shape;
    Runner& runner = compiled_takes_inputs() ? *compiled_ : onnx_runner();
    runner.place(inputs_);
    for (size_t i = 0; i < inputs_.size(); ++i) {
      request[i].copy_to(inputs_[i].data, 0, byte_count(inputs_[i]));
    }
    return without_flags(runner.run(inputs_, 0, weights_));
  }

  // Returns the first slices, as many as fit one run.
  Slices next_run(Slices remaining) const {
    const Slice* last = remaining.first;
    for (int64_t size = 0; last != remaining.last && (size += last->size) <= program_.max_size;)
      ++last;
    return {remaining.first, last};
  }

  // Each of the returned tensors is the first row of an output, and the other rows follow it.
  Tensors run_slices(Slices slices) {
    Shape axes;
    Runner& runner = runner_for(slices, axes);
    {
      const NvtxRange range("hotrow: gather inputs");
      runner.place(inputs_);
      collator_->fill(slices, inputs_);
    }
    const NvtxRange range("hotrow: compute");
    const int64_t padded_rows = element_count(axes);
    int64_t rows = 0;
    for (const Slice& slice : slices) rows += slice.size;
    Tensors outputs = runner.run(inputs_, rows, weights_);
    // The padding's lookups were skipped, which may have caused the fault. This run has them.
    if (rows < padded_rows && fault_in(outputs)) {
      outputs = runner.run(inputs_, padded_rows, weights_);
    }
    outputs = without_flags(std::move(outputs));
    for (size_t i = 0; i < outputs.size(); ++i) {
      Shape& shape = outputs[i].shape;
      if (shape.size() < axes.size() || !std::equal(axes.begin(), axes.end(), shape.begin())) {
        fail("output ", program_.outputs[i].name, " has shape ", describe(shape),
             " for a batch of ", padded_rows, " rows, so this model cannot be batched");
      }
      shape.erase(shape.begin(), shape.begin() + axes.size());
    }
    return outputs;
  }

  // Also sets the inputs' shapes and the outputs' `axes`, with the padding that the runner needs.
  Runner& runner_for(Slices slices, Shape& axes) {
    for (const int64_t fewest : kFewest) {
      if (!compiled_) break;
      axes = collator_->set_shapes(slices, compiled_padding(fewest), inputs_);
      if (compiled_takes_inputs()) return *compiled_;
    }
    axes = collator_->set_shapes(slices, {}, inputs_);
    return onnx_runner();
  }

  // Returns the same as run_slices, but with no padding between the slices' rows.
  Tensors run_and_assemble(Slices all) {
    if (all.count() == 0) return declared_rows();
    int64_t total = 0, done = 0;
    for (const Slice& slice : all) total += slice.rows;
    Tensors whole;
    for (Slices run = next_run(all); run.count() > 0; run = next_run({run.last, all.last})) {
      const Tensors part = run_slices(run);
      if (whole.empty()) whole = reserve_rows(part, total);
      int64_t position = 0;
      for (const Slice& slice : run) {
        for (size_t i = 0; i < whole.size(); ++i) {
          if (part[i].shape != whole[i].shape) {
            fail("the rows of output ", program_.outputs[i].name, " differ in size");
          }
          const size_t row = byte_count(part[i]);
          if (row == 0) continue;
          std::memcpy(bytes_of(whole[i]) + done * row, bytes_of(part[i]) + position * row,
                      slice.rows * row);
        }
        done += slice.rows;
        position += slice.size;
      }
    }
    return whole;
  }

  Tensors reserve_rows(Tensors rows, int64_t count) {
    for (Tensor& tensor : rows) tensor.shape.insert(tensor.shape.begin(), count);
    pack_into(assembled_.reserve(packed_size(rows)), rows);
    for (Tensor& tensor : rows) tensor.shape.erase(tensor.shape.begin());
    return rows;
  }

  // Requests without rows never reach a runner, so their outputs' free axes are empty too.
  Tensors declared_rows() const {
    Tensors rows;
    for (const TensorSpec& spec : program_.outputs) {
      Shape shape(spec.shape.begin() + program_.plan.candidate_axis + 1, spec.shape.end());
      std::replace(shape.begin(), shape.end(), kDynamic, int64_t{0});
      rows.push_back({spec.type, shape, nullptr});
    }
    return rows;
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
      const auto open = [](const Weights& weights) { return weights.onnx().new_session(); };
      onnx_ = std::make_unique<CpuRunner>(open, program_.onnx->lookups, model_.tables());
    }
    return *onnx_;
  }

  const GraphModel& model_;
  const Program& program_;
  const std::unique_ptr<Collator> collator_;
  std::unique_ptr<Runner> compiled_, onnx_;
  ReadTransaction transaction_;
  SharedWeights weights_;
  uint64_t version_ = 0;
  std::vector<Slice> slices_;
  Tensors inputs_;
  HostBuffer assembled_;
};

std::unique_ptr<Worker> GraphModel::new_worker(int device) const {
  return std::make_unique<GraphWorker>(
      *this, program().compiled ? compiled_.at(device)->new_runner() : nullptr, *releases_,
      uses_gpu());
}

}  // namespace

std::unique_ptr<Model> open_graph_model(Program program, StoredWeights weights, Tables tables,
                                        const std::vector<int>& devices) {
  return std::make_unique<GraphModel>(std::move(program), std::move(weights), std::move(tables),
                                      devices);
}

}  // namespace hotrow::executor
