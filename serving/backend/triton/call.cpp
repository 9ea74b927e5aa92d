#include "backend/triton/call.h"

#include <algorithm>
#include <cstring>

#include "backend/executor/encoder/input_encoder.h"
#include "core/base/log.h"

#ifdef HOTROW_WITH_CUDA
#include "cuda/base/runtime.h"
#endif

namespace hotrow::triton {
namespace {

using executor::DataType;

// A longer timeout is as good as none, and could overflow the clock.
constexpr uint64_t kLongestTimeoutMicroseconds = 86'400'000'000;

int triton_type(DataType type) {
  constexpr std::pair<DataType, int> kTypes[] = {
      {DataType::kFloat32, kTypeFp32}, {DataType::kInt64, kTypeInt64},
      {DataType::kInt32, kTypeInt32},  {DataType::kFloat16, kTypeFp16},
      {DataType::kBool, kTypeBool},    {DataType::kUint8, kTypeUint8},
      {DataType::kInt8, kTypeInt8},    {DataType::kInt16, kTypeInt16},
      {DataType::kFloat64, kTypeFp64}, {DataType::kString, kTypeBytes},
  };
  for (const auto& [ours, theirs] : kTypes) {
    if (ours == type) return theirs;
  }
  fail("Triton cannot send a tensor of type ", executor::name_of(type));
}

uint64_t nanoseconds(Clock::time_point time) {
  return std::chrono::duration_cast<std::chrono::nanoseconds>(time.time_since_epoch()).count();
}

// For calls after which there is nobody left to tell.
void log_failure(Failure* failure) noexcept {
  try {
    check(failure);
  } catch (const std::exception& error) {
    log_error(error.what());
  }
}

// A caller's tensors are in GPU memory if it uses CUDA shared memory.
void copy_with_gpu([[maybe_unused]] void* to, [[maybe_unused]] const void* from,
                   [[maybe_unused]] uint64_t bytes, [[maybe_unused]] int ordinal) {
#ifdef HOTROW_WITH_CUDA
  const BackgroundScope scope(devices_on(ordinal).front());
  copy_and_wait(to, from, bytes, cudaStreamPerThread);
#else
  fail("this hotrow was built without CUDA, so it cannot use CUDA shared memory");
#endif
}

}  // namespace

Refusal refusal_for(const std::exception_ptr& exception) noexcept {
  try {
    std::rethrow_exception(exception);
  } catch (const StoreError& error) {
    return {kUnavailableCode, error.what()};
  } catch (const DeviceError& error) {
    return {kUnavailableCode, error.what()};
  } catch (const Error& error) {
    return {kInvalidArgumentCode, error.what()};
  } catch (const std::bad_alloc&) {
    return {kUnavailableCode, "out of memory"};
  } catch (const std::exception& error) {
    return {kInternalCode, error.what()};
  } catch (...) {
    return {kInternalCode, "unknown error"};
  }
}

Call::~Call() { log_failure(TRITONBACKEND_RequestRelease(request_, kReleaseAll)); }

void Call::read(const executor::Model& model) {
  uint64_t timeout = 0;
  check(TRITONBACKEND_InferenceRequestTimeoutMicroseconds(request_, &timeout));
  if (timeout > 0 && timeout < kLongestTimeoutMicroseconds) {
    deadline_ = arrival_ + std::chrono::microseconds(timeout);
  }
  const auto& encoder = model.program().encoder;
  const auto& specs = encoder ? encoder->raw_inputs() : model.program().inputs;
  inputs_.reserve(specs.size());
  for (const auto& spec : specs) inputs_.push_back(read_input(spec));
  if (encoder) inputs_ = encoder->encode(inputs_, downloads_);
  size_ = model.check(inputs_);
}

executor::Input Call::read_input(const executor::TensorSpec& spec) {
  RequestInput* given = nullptr;
  int type = 0;
  const int64_t* shape = nullptr;
  uint32_t rank = 0, buffers = 0;
  check(TRITONBACKEND_RequestInput(request_, spec.name.c_str(), &given));
  check(TRITONBACKEND_InputProperties(given, nullptr, &type, &shape, &rank, nullptr, &buffers));
  if (type != triton_type(spec.type)) {
    fail("input ", spec.name, " must have the type ", executor::name_of(spec.type));
  }
  executor::Input input{{shape, shape + rank}, {}};
  // Triton has no scalars, so one travels with the shape [1].
  if (spec.shape.empty() && input.shape == executor::Shape{1}) input.shape.clear();
  input.parts.reserve(buffers);
  for (uint32_t i = 0; i < buffers; ++i) {
    const void* data = nullptr;
    uint64_t bytes = 0;
    int memory = kCpuMemory;
    int64_t device = 0;
    check(TRITONBACKEND_InputBuffer(given, i, &data, &bytes, &memory, &device));
    if (memory == kGpuMemory) {
      std::byte* copy = downloads_.emplace_back(new std::byte[bytes]).get();
      copy_with_gpu(copy, data, bytes, device);
      data = copy;
    }
    input.parts.push_back({static_cast<const std::byte*>(data), bytes});
  }
  return input;
}

bool Call::is_cancelled() const noexcept {
  bool is_cancelled = false;
  log_failure(TRITONBACKEND_RequestIsCancelled(request_, &is_cancelled));
  return is_cancelled;
}

void Call::write_outputs(Response* response, const executor::Program& program,
                         const executor::Tensors& outputs, int device) const {
  uint32_t count = 0;
  check(TRITONBACKEND_RequestOutputCount(request_, &count));
  std::vector<const char*> wanted(count);
  for (uint32_t i = 0; i < count; ++i) {
    check(TRITONBACKEND_RequestOutputName(request_, i, &wanted[i]));
  }
  // The outputs keep the model's order, for callers that read them by position.
  for (size_t i = 0; i < outputs.size(); ++i) {
    const std::string& name = program.outputs[i].name;
    if (std::find(wanted.begin(), wanted.end(), name) == wanted.end()) continue;
    const executor::Tensor& result = outputs[i];
    const executor::Shape scalar{1};
    const executor::Shape& shape = result.shape.empty() ? scalar : result.shape;
    ResponseOutput* output = nullptr;
    check(TRITONBACKEND_ResponseOutput(response, &output, name.c_str(), triton_type(result.type),
                                       shape.data(), shape.size()));
    const uint64_t bytes = executor::byte_count(result);
    void* data = nullptr;
    int memory = kCpuMemory;
    int64_t memory_device = 0;
    check(TRITONBACKEND_OutputBuffer(output, &data, bytes, &memory, &memory_device));
    if (bytes == 0) continue;
    if (memory == kGpuMemory) {
      copy_with_gpu(data, result.data, bytes, memory_device);
    } else {
      std::memcpy(data, result.data, bytes);
    }
  }
  if (!program.onnx) {
    // HPS's backend gives these with the rows of bare tables. It counts the CPU as device 0.
    const int64_t keys = executor::element_count(inputs_.front().shape);
    check(TRITONBACKEND_ResponseSetIntParameter(response, "NumSample",
                                                keys / std::max<int64_t>(program.sample_keys, 1)));
    check(TRITONBACKEND_ResponseSetIntParameter(response, "DeviceID", std::max(device, 0)));
  }
}

void Call::answer(const executor::Program& program, const executor::Tensors& outputs, int device,
                  std::optional<uint64_t> version, const BatchTimes& times) noexcept {
  Response* response = nullptr;
  log_failure(TRITONBACKEND_ResponseNew(&response, request_));
  if (!response) return;
  try {
    write_outputs(response, program, outputs, device);
    if (version) {
      check(TRITONBACKEND_ResponseSetIntParameter(response, kVersionParameter, *version));
    }
  } catch (...) {
    const Refusal refusal = refusal_for(std::current_exception());
    return send(response, &refusal, times);
  }
  send(response, nullptr, times);
}

void Call::refuse(const Refusal& refusal) noexcept {
  Response* response = nullptr;
  log_failure(TRITONBACKEND_ResponseNew(&response, request_));
  const Clock::time_point now = Clock::now();
  if (response) send(response, &refusal, {now, now});
}

// Triton takes the time until `start` for the time in the queue, so ours is counted too.
void Call::send(Response* response, const Refusal* refusal, const BatchTimes& times) noexcept {
  Failure* failure =
      refusal ? TRITONSERVER_ErrorNew(refusal->code, refusal->message.c_str()) : nullptr;
  log_failure(TRITONBACKEND_ResponseSend(response, kFinalResponse, failure));
  if (failure) TRITONSERVER_ErrorDelete(failure);
  const uint64_t start = nanoseconds(times.start);
  log_failure(TRITONBACKEND_ModelInstanceReportStatistics(instance_, request_, !refusal, start,
                                                          start, nanoseconds(times.compute_end),
                                                          nanoseconds(Clock::now())));
}

void Call::report_batch(uint64_t rows, const BatchTimes& times) const noexcept {
  const uint64_t start = nanoseconds(times.start), end = nanoseconds(times.compute_end);
  log_failure(
      TRITONBACKEND_ModelInstanceReportBatchStatistics(instance_, rows, start, start, end, end));
}

}  // namespace hotrow::triton
