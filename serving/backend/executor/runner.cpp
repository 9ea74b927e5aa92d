#include "backend/executor/runner.h"

#include <cstring>

#include "backend/executor/library.h"

namespace hotrow::executor {
namespace {

class CpuModel final : public CompiledModel {
 public:
  explicit CpuModel(const Program& program) : program_(program) {
    const std::string& packed = program.compiled->packed_weights;
    weights_ = buffer_.reserve(packed.size());
    std::memcpy(weights_, packed.data(), packed.size());
  }

  std::unique_ptr<Runner> new_runner() const override {
    return std::make_unique<CpuRunner>(open_session(program_, weights_, kCpu, nullptr),
                                       program_.compiled->lookups);
  }

 private:
  const Program& program_;
  HostBuffer buffer_;
  std::byte* weights_;
};

}  // namespace

std::unique_ptr<CompiledModel> CompiledModel::open(const Program& program,
                                                   [[maybe_unused]] const Tables& tables,
                                                   int device) {
  if (device == kCpu) return std::make_unique<CpuModel>(program);
#ifdef HOTROW_WITH_CUDA
  return open_on_gpu(program, tables, device);
#else
  fail("this hotrow was built without CUDA");
#endif
}

std::unique_ptr<Session> CompiledModel::open_session(const Program& program, std::byte* weights,
                                                     int device, void* stream) {
  const CompiledGraph& graph = *program.compiled;
  CompiledSessionOptions options{graph.library, device, stream, graph.weights,
                                 program.outputs.size() + graph.faults.size()};
  pack_into(weights, options.weights);
  const auto open = function_in<OpenCompiledSession>(graph.adapter, "hotrow_open_session");
  return std::unique_ptr<Session>(open(options));
}

}  // namespace hotrow::executor
