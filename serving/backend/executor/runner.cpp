#include "backend/executor/runner.h"

#include "backend/executor/library.h"

namespace hotrow::executor {
namespace {

class CpuModel final : public CompiledModel {
 public:
  CpuModel(const Program& program, const Tables& tables, const Weights& weights)
      : program_(program), tables_(tables) {
    open_session(program, weights.packed(), kCpu, nullptr);  // Code that cannot load fails now.
  }

  std::unique_ptr<Runner> new_runner() const override {
    const auto open = [this](const Weights& weights) {
      return open_session(program_, weights.packed(), kCpu, nullptr);
    };
    return std::make_unique<CpuRunner>(open, program_.compiled->lookups, tables_);
  }

 private:
  const Program& program_;
  const Tables& tables_;
};

}  // namespace

std::unique_ptr<CompiledModel> CompiledModel::open(const Program& program, const Tables& tables,
                                                   const Weights& weights, int device) {
  if (device == kCpu) return std::make_unique<CpuModel>(program, tables, weights);
#ifdef HOTROW_WITH_CUDA
  return open_on_gpu(program, tables, weights, device);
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
