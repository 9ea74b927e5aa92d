// Runs compiled code on a GPU. The copy in, the lookups, the dense stages and the copy out replay
// as one CUDA graph for each set of input shapes. Batches are padded to a few sizes, the buckets,
// so that few graphs serve them all. Shapes that have no graph launch the same work directly.
//
// A graph holds the addresses of the runner's buffers and of memory in the session's private pool.
// The invariant is that those stay valid for as long as the graph exists: whenever a buffer moves,
// all the graphs are dropped. Graphs may share memory because they run one at a time on one stream,
// and none leaves anything in it that a later one reads.
#include "backend/executor/runner.h"

#include <algorithm>
#include <map>
#include <mutex>

#include "backend/executor/gpu/copy.h"
#include "backend/executor/gpu/lookups.h"
#include "backend/executor/gpu/resources.h"
#include "cuda/base/runtime.h"

namespace hotrow::executor {
namespace {

// Where axes other than the batch vary, a shape gets a graph once it recurs, while there is room.
constexpr size_t kMostGraphs = 256, kMostShapesRemembered = 4096;
// The count of live rows lies in front of the inputs, so that the same copy takes it to the GPU.
constexpr size_t kHeaderBytes = kAlignment;

// Freeing GPU memory can invalidate another thread's capture.
std::mutex capture_mutex;

class PrivatePoolScope {
 public:
  explicit PrivatePoolScope(Session& session) : session_(session) {
    session.use_private_pool(true);
  }
  ~PrivatePoolScope() { session_.use_private_pool(false); }

 private:
  Session& session_;
};

struct Graph {
  std::unique_ptr<CUgraphExec_st, cudaError_t (*)(cudaGraphExec_t)> executable;
  Tensors outputs;
};

class GpuRunner final : public Runner {
 public:
  template <typename OpenSession>
  GpuRunner(const Program& program, const GpuTables& gpu, OpenSession open_session)
      : program_(program),
        gpu_(gpu),
        can_capture_(!gpu.has_tiers()),
        has_free_axes_(program.has_free_axes()),
        stream_(gpu.device),
        lookups_(gpu, program.compiled->lookups, stream_),
        host_inputs_(gpu.device),
        host_outputs_(gpu.device),
        session_(open_session(stream_)) {}

  ~GpuRunner() override {
    const std::lock_guard lock(capture_mutex);
    const BackgroundScope scope(gpu_.device);
    cudaStreamSynchronize(stream_);
    graphs_.clear();
    session_.reset();
    device_inputs_.reset();
  }

  bool replays_graphs() const override { return can_capture_; }

  void place(Tensors& inputs) override {
    if (host_inputs_.grow_to(kHeaderBytes + packed_size(inputs)) || !device_inputs_) {
      const BackgroundScope scope(gpu_.device);
      graphs_.clear();
      device_inputs_.reset();
      device_inputs_ = std::make_unique<DeviceBuffer>(gpu_.device, host_inputs_.capacity(),
                                                      "Send smaller requests");
    }
    pack_into(host_inputs_.data() + kHeaderBytes, inputs);
  }

  Tensors run(const Tensors& inputs, int64_t live_rows, const SharedWeights&) override {
    const BackgroundScope scope(gpu_.device);
    *reinterpret_cast<int32_t*>(host_inputs_.data()) = live_rows;
    sizes_.clear();
    for (const Tensor& input : inputs) {
      sizes_.insert(sizes_.end(), input.shape.begin(), input.shape.end());
    }
    if (const auto found = graphs_.find(sizes_); found != graphs_.end()) {
      check(cudaGraphLaunch(found->second.executable.get(), stream_), "launching a graph");
      wait_for(stream_, gpu_);
      return found->second.outputs;
    }
    if (!is_worth_capturing()) return launch_and_wait(inputs);
    // The first run answers the batch. It also loads kernels and sets up cuBLAS for this thread,
    // neither of which may happen during a capture.
    const PrivatePoolScope pool(*session_);
    Tensors outputs = launch_and_wait(inputs);
    capture(inputs);
    return outputs;
  }

 private:
  bool is_worth_capturing() {
    if (!can_capture_ || graphs_.size() >= kMostGraphs) return false;
    if (!has_free_axes_) return true;
    if (sightings_.size() >= kMostShapesRemembered) sightings_.clear();
    return ++sightings_[sizes_] > 1;
  }

  Tensors launch(const Tensors& inputs) {
    std::byte* on_gpu = device_inputs_->data();
    copy_async({{on_gpu, host_inputs_.data(), kHeaderBytes + packed_size(inputs)}}, stream_);
    Tensors arguments = inputs;
    pack_into(on_gpu + kHeaderBytes, arguments);
    if (program_.plan.layout == Layout::kRows) {
      lookups_.skip_padding(reinterpret_cast<const int32_t*>(on_gpu), inputs.front().shape[0]);
    }
    const Tensors results = session_->run(arguments, lookups_);

    Tensors outputs = results;
    if (host_outputs_.grow_to(packed_size(outputs))) graphs_.clear();
    pack_into(host_outputs_.data(), outputs);
    std::vector<Copy> copies;
    for (size_t i = 0; i < outputs.size(); ++i) {
      copies.push_back({outputs[i].data, results[i].data, byte_count(outputs[i])});
    }
    copy_async(copies, stream_);
    return outputs;
  }

  Tensors launch_and_wait(const Tensors& inputs) {
    Tensors outputs;
    try {
      outputs = launch(inputs);
    } catch (...) {
      wait_for(stream_, gpu_);  // What was queued must not read the next batch's inputs.
      throw;
    }
    wait_for(stream_, gpu_);
    return outputs;
  }

  // Other code in the process can spoil a capture, as by synchronising the device. The shapes then
  // stay without a graph, and the next batch that has them tries again.
  void capture(const Tensors& inputs) {
    const std::lock_guard lock(capture_mutex);
    check(cudaStreamBeginCapture(stream_, cudaStreamCaptureModeRelaxed), "starting a capture");
    std::optional<Tensors> outputs;
    try {
      outputs = launch(inputs);
    } catch (const std::exception&) {
    }
    cudaGraph_t graph = nullptr;
    cudaGraphExec_t executable = nullptr;
    if (cudaStreamEndCapture(stream_, &graph) == cudaSuccess && outputs &&
        cudaGraphInstantiate(&executable, graph, 0) == cudaSuccess) {
      cudaGraphUpload(executable, stream_);
      graphs_.emplace(sizes_, Graph{{executable, cudaGraphExecDestroy}, std::move(*outputs)});
    }
    if (graph) cudaGraphDestroy(graph);
    cudaGetLastError();
  }

  const Program& program_;
  const GpuTables& gpu_;
  const bool can_capture_, has_free_axes_;
  const WorkerStream stream_;
  GpuLookups lookups_;
  PinnedBuffer host_inputs_, host_outputs_;
  std::unique_ptr<DeviceBuffer> device_inputs_;
  std::unique_ptr<Session> session_;
  // The keys of both maps are the sizes of all the inputs' axes.
  std::vector<int64_t> sizes_;
  std::map<std::vector<int64_t>, Graph> graphs_;
  std::map<std::vector<int64_t>, int> sightings_;
};

class GpuModel final : public CompiledModel {
 public:
  GpuModel(const Program& program, const Tables& tables, const Weights& weights, int device)
      : program_(program), gpu_(tables, device, program.compiled->interactions) {
    upload(weights, weights_);
  }

  void stage(const Weights& weights) override { upload(weights, staged_); }

  void overwrite_with_staged() override {
    const BackgroundScope scope(gpu_.device);
    copy_and_wait(weights_->data(), staged_->data(), weights_->bytes(), cudaStreamPerThread);
  }

  std::unique_ptr<Runner> new_runner() const override {
    const BackgroundScope scope(gpu_.device);
    return std::make_unique<GpuRunner>(program_, gpu_, [&](Stream stream) {
      return open_session(program_, weights_->data(), cuda_ordinal(gpu_.device), stream);
    });
  }

 private:
  // All of a program's weights have the same size, so a buffer is allocated once.
  void upload(const Weights& weights, std::unique_ptr<DeviceBuffer>& buffer) const {
    const BackgroundScope scope(gpu_.device);
    if (!buffer) {
      buffer =
          std::make_unique<DeviceBuffer>(gpu_.device, std::max(weights.packed_bytes(), kAlignment),
                                         "Lower the size of the caches");
    }
    buffer->upload(weights.packed(), weights.packed_bytes(), cudaStreamPerThread);
  }

  const Program& program_;
  const GpuTables gpu_;
  std::unique_ptr<DeviceBuffer> weights_, staged_;
};

}  // namespace

std::unique_ptr<CompiledModel> open_on_gpu(const Program& program, const Tables& tables,
                                           const Weights& weights, int device) {
  return std::make_unique<GpuModel>(program, tables, weights, device);
}

}  // namespace hotrow::executor
