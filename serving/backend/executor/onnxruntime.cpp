#include "backend/executor/onnxruntime.h"

#include <algorithm>
#include <cstdlib>
#include <exception>
#include <mutex>

#include "backend/executor/library.h"
#include "backend/executor/onnxruntime_api.h"

namespace hotrow::executor {
namespace {

// A process loads one ONNX Runtime, so its table of functions is set once.
void* const* functions = nullptr;

template <typename Signature, typename... Arguments>
auto call(ort::Slot<Signature> slot, Arguments... arguments) {
  return reinterpret_cast<Signature*>(functions[slot.position])(arguments...);
}

template <typename Signature, typename... Arguments>
void call_checked(ort::Slot<Signature> slot, Arguments... arguments) {
  ort::Status* status = call(slot, arguments...);
  if (!status) return;
  const std::string message = call(ort::GetErrorMessage, status);
  call(ort::ReleaseStatus, status);
  fail("ONNX Runtime failed: ", message);
}

struct Release {
  void operator()(ort::Session* session) const { call(ort::ReleaseSession, session); }
  void operator()(ort::Value* value) const { call(ort::ReleaseValue, value); }
  void operator()(ort::TensorInfo* info) const { call(ort::ReleaseTensorTypeAndShapeInfo, info); }
};
template <typename T>
using Owned = std::unique_ptr<T, Release>;

Tensor view_of(ort::Value* value) {
  ort::TensorInfo* info = nullptr;
  call_checked(ort::GetTensorTypeAndShape, value, &info);
  const Owned<ort::TensorInfo> owned(info);
  int type = 0;
  size_t rank = 0;
  call_checked(ort::GetTensorElementType, info, &type);
  call_checked(ort::GetDimensionsCount, info, &rank);
  Tensor tensor{static_cast<DataType>(type), Shape(rank), nullptr};
  call_checked(ort::GetDimensions, info, tensor.shape.data(), rank);
  call_checked(ort::GetTensorMutableData, value, &tensor.data);
  return tensor;
}

// ONNX Runtime calls a kernel on the thread that runs the session, which is how it finds this.
struct CurrentRun {
  const LookupNodes& nodes;
  Lookups& lookups;
  std::exception_ptr failure;
};
thread_local CurrentRun* current_run = nullptr;

struct LookupKernel {
  int64_t node, width;

  void compute(ort::KernelContext* context) const {
    size_t count = 0;
    call_checked(ort::KernelContext_GetInputCount, context, &count);
    Tensors inputs;
    for (size_t i = 0; i < count; ++i) {
      ort::Value* value = nullptr;
      call_checked(ort::KernelContext_GetInput, context, i, &value);
      inputs.push_back(view_of(value));
    }
    Shape shape = leading_shape(inputs);
    const int64_t rows = element_count(shape);
    shape.push_back(width);
    ort::Value* output = nullptr;
    void* data = nullptr;
    call_checked(ort::KernelContext_GetOutput, context, 0, shape.data(), shape.size(), &output);
    call_checked(ort::GetTensorMutableData, output, &data);
    current_run->lookups.look_up(node, inputs, {{DataType::kFloat32, {rows, width}, data}});
  }

  // The output's shape without its last axis.
  Shape leading_shape(const Tensors& inputs) const {
    const LookupSpec& spec = current_run->nodes.at(node).at(0);
    if (spec.has_offsets) return {std::max<int64_t>(element_count(inputs.at(1).shape) - 1, 0)};
    Shape shape = inputs.at(0).shape;
    if (spec.combiner != Combiner::kNone && !shape.empty()) shape.pop_back();
    return shape;
  }
};

ort::Status* create_kernel(const ort::CustomOperator*, const void*, const ort::KernelInfo* info,
                           void** made) {
  LookupKernel kernel{};
  ort::Status* status = call(ort::KernelInfoGetAttribute_int64, info, "node", &kernel.node);
  if (!status) status = call(ort::KernelInfoGetAttribute_int64, info, "width", &kernel.width);
  if (!status) *made = new LookupKernel(kernel);
  return status;
}

// The exception is kept for the caller, since its type tells whose fault the failure is.
ort::Status* compute(void* kernel, ort::KernelContext* context) {
  try {
    static_cast<LookupKernel*>(kernel)->compute(context);
    return nullptr;
  } catch (...) {
    current_run->failure = std::current_exception();
    return call(ort::CreateStatus, ort::kFailure, "a lookup failed");
  }
}

ort::CustomOperator lookup_operator() {
  using Self = const ort::CustomOperator*;
  ort::CustomOperator op{};
  op.version = ort::kApiVersion;
  op.name = [](Self) { return "Lookup"; };
  op.provider = [](Self) { return "CPUExecutionProvider"; };
  op.input_count = op.output_count = [](Self) { return size_t{1}; };
  op.input_type = [](Self, size_t) { return ort::kAnyType; };
  op.input_kind = [](Self, size_t) { return ort::kVariadicArgument; };
  op.input_memory = [](Self, size_t) { return ort::kDefaultMemory; };
  op.output_type = [](Self, size_t) { return static_cast<int>(DataType::kFloat32); };
  op.output_kind = [](Self, size_t) { return ort::kRequiredArgument; };
  op.least_variadic_inputs = op.least_variadic_outputs = [](Self) { return 1; };
  op.are_variadic_inputs_alike = op.are_variadic_outputs_alike = [](Self) { return 0; };
  op.create_kernel = create_kernel;
  op.compute = compute;
  op.destroy_kernel = [](void* kernel) { delete static_cast<LookupKernel*>(kernel); };
  return op;
}

// What all models share. It is never released, since a model may be in use as the process exits.
struct Runtime {
  ort::Environment* environment = nullptr;
  ort::MemoryInfo* host_memory = nullptr;
  ort::Options* options = nullptr;
  ort::Domain* domain = nullptr;
  const ort::CustomOperator lookup = lookup_operator();

  explicit Runtime(const std::string& library) {
    // Recent releases report to their maker unless this is set. A plain Triton does not set it.
    setenv("ORT_DISABLE_TELEMETRY", "1", /*overwrite=*/0);
    const auto base = function_in<const ort::ApiBase*()>(library, "OrtGetApiBase")();
    functions = base->get_api(ort::kApiVersion);
    if (!functions) fail(library, " is too old");
    call_checked(ort::CreateEnv, ort::kLogFatalOnly, "hotrow", &environment);
    call_checked(ort::CreateCpuMemoryInfo, ort::kDeviceAllocator, ort::kDefaultMemory,
                 &host_memory);
    call_checked(ort::CreateCustomOpDomain, "hotrow", &domain);
    call_checked(ort::CustomOpDomain_Add, domain, &lookup);
    call_checked(ort::CreateSessionOptions, &options);
    call_checked(ort::AddCustomOpDomain, options, domain);
    // Idle threads that spin would take the cores from the server's own.
    call_checked(ort::AddSessionConfigEntry, options, "session.intra_op.allow_spinning", "0");
  }
};

const Runtime& runtime_in(const std::string& library) {
  static const Runtime& only = *new Runtime(library);
  return only;
}

std::vector<const char*> names_of(const std::vector<std::string>& strings) {
  std::vector<const char*> names;
  for (const std::string& name : strings) names.push_back(name.c_str());
  return names;
}

}  // namespace

struct OnnxModel::Loaded {
  const Runtime& runtime;
  const LookupNodes& nodes;
  std::vector<const char*> input_names, output_names;
  Owned<ort::Session> session;
};

class OnnxModel::OnnxSession final : public Session {
 public:
  explicit OnnxSession(const Loaded& model) : model_(model) {}

  Tensors run(const Tensors& inputs, Lookups& lookups) override {
    outputs_.clear();
    std::vector<Owned<ort::Value>> owned_inputs;
    std::vector<ort::Value*> given, results(model_.output_names.size());
    for (const Tensor& input : inputs) {
      call_checked(ort::CreateTensorWithDataAsOrtValue, model_.runtime.host_memory, input.data,
                   byte_count(input), input.shape.data(), input.shape.size(),
                   static_cast<int>(input.type), &given.emplace_back());
      owned_inputs.emplace_back(given.back());
    }
    CurrentRun run{model_.nodes, lookups, nullptr};
    current_run = &run;
    try {
      call_checked(ort::Run, model_.session.get(), nullptr, model_.input_names.data(), given.data(),
                   given.size(), model_.output_names.data(), results.size(), results.data());
    } catch (const Error&) {
      if (run.failure) std::rethrow_exception(run.failure);
      throw;
    }
    for (ort::Value* result : results) outputs_.emplace_back(result);
    Tensors views;
    for (ort::Value* result : results) views.push_back(view_of(result));
    return views;
  }

 private:
  const Loaded& model_;
  std::vector<Owned<ort::Value>> outputs_;
};

OnnxModel::OnnxModel(const Program& program, const std::string& serialised_graph) {
  const OnnxGraph& graph = *program.onnx;
  const Runtime& runtime = runtime_in(graph.library);
  // Two sessions that start at once would both register our domain, and one would fail.
  static std::mutex starting;
  const std::lock_guard lock(starting);
  ort::Session* session = nullptr;
  call_checked(ort::CreateSessionFromArray, runtime.environment, serialised_graph.data(),
               serialised_graph.size(), runtime.options, &session);
  loaded_.reset(new Loaded{runtime, graph.lookups, names_of(graph.inputs), names_of(graph.outputs),
                           Owned<ort::Session>(session)});
}

OnnxModel::~OnnxModel() = default;

std::unique_ptr<Session> OnnxModel::new_session() const {
  return std::make_unique<OnnxSession>(*loaded_);
}

}  // namespace hotrow::executor
