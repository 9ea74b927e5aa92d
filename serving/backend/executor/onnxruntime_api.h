// The part of ONNX Runtime's C API that we use, in our own words, since its wheel has no header.
// The API is a table of functions that only ever grows at its end.
#pragma once

#include <cstddef>
#include <cstdint>

namespace hotrow::ort {

// The oldest version whose custom operators can report an error.
constexpr uint32_t kApiVersion = 16;

struct Domain;
struct Environment;
struct KernelContext;
struct KernelInfo;
struct MemoryInfo;
struct Options;
struct Session;
struct Status;  // Null for success.
struct TensorInfo;
struct Value;

struct ApiBase {
  void* const* (*get_api)(uint32_t version);
};

struct CustomOperator {
  uint32_t version;
  void* (*create_kernel_unchecked)(const CustomOperator*, const void* api, const KernelInfo*);
  const char* (*name)(const CustomOperator*);
  const char* (*provider)(const CustomOperator*);
  int (*input_type)(const CustomOperator*, size_t index);
  size_t (*input_count)(const CustomOperator*);
  int (*output_type)(const CustomOperator*, size_t index);
  size_t (*output_count)(const CustomOperator*);
  void (*compute_unchecked)(void* kernel, KernelContext*);
  void (*destroy_kernel)(void* kernel);
  int (*input_kind)(const CustomOperator*, size_t index);
  int (*output_kind)(const CustomOperator*, size_t index);
  int (*input_memory)(const CustomOperator*, size_t index);
  int (*least_variadic_inputs)(const CustomOperator*);
  int (*are_variadic_inputs_alike)(const CustomOperator*);
  int (*least_variadic_outputs)(const CustomOperator*);
  int (*are_variadic_outputs_alike)(const CustomOperator*);
  Status* (*create_kernel)(const CustomOperator*, const void* api, const KernelInfo*, void** made);
  Status* (*compute)(void* kernel, KernelContext*);
};

constexpr int kRequiredArgument = 0, kVariadicArgument = 2;
constexpr int kAnyType = 0, kDefaultMemory = 0, kDeviceAllocator = 0;
constexpr int kFailure = 1, kLogFatalOnly = 4;

// A function's position in the table, and its type.
template <typename Signature>
struct Slot {
  size_t position;
};

constexpr Slot<Status*(int, const char*)> CreateStatus{0};
constexpr Slot<const char*(const Status*)> GetErrorMessage{2};
constexpr Slot<Status*(int, const char*, Environment**)> CreateEnv{3};
constexpr Slot<Status*(const Environment*, const void*, size_t, const Options*, Session**)>
    CreateSessionFromArray{8};
constexpr Slot<Status*(Session*, const void*, const char* const*, Value* const*, size_t,
                       const char* const*, size_t, Value**)>
    Run{9};
constexpr Slot<Status*(Options**)> CreateSessionOptions{10};
constexpr Slot<Status*(const char*, Domain**)> CreateCustomOpDomain{26};
constexpr Slot<Status*(Domain*, const CustomOperator*)> CustomOpDomain_Add{27};
constexpr Slot<Status*(Options*, Domain*)> AddCustomOpDomain{28};
constexpr Slot<Status*(const MemoryInfo*, void*, size_t, const int64_t*, size_t, int, Value**)>
    CreateTensorWithDataAsOrtValue{49};
constexpr Slot<Status*(Value*, void**)> GetTensorMutableData{51};
constexpr Slot<Status*(const TensorInfo*, int*)> GetTensorElementType{60};
constexpr Slot<Status*(const TensorInfo*, size_t*)> GetDimensionsCount{61};
constexpr Slot<Status*(const TensorInfo*, int64_t*, size_t)> GetDimensions{62};
constexpr Slot<Status*(const Value*, TensorInfo**)> GetTensorTypeAndShape{65};
constexpr Slot<Status*(int, int, MemoryInfo**)> CreateCpuMemoryInfo{69};
constexpr Slot<Status*(const KernelInfo*, const char*, int64_t*)> KernelInfoGetAttribute_int64{86};
constexpr Slot<Status*(const KernelContext*, size_t*)> KernelContext_GetInputCount{88};
constexpr Slot<Status*(const KernelContext*, size_t, Value**)> KernelContext_GetInput{90};
constexpr Slot<Status*(KernelContext*, size_t, const int64_t*, size_t, Value**)>
    KernelContext_GetOutput{91};
constexpr Slot<void(Status*)> ReleaseStatus{93};
constexpr Slot<void(Session*)> ReleaseSession{95};
constexpr Slot<void(Value*)> ReleaseValue{96};
constexpr Slot<void(TensorInfo*)> ReleaseTensorTypeAndShapeInfo{99};
constexpr Slot<Status*(Options*, const char*, const char*)> AddSessionConfigEntry{130};

}  // namespace hotrow::ort
