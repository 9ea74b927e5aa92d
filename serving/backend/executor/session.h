// The interface between the executor and a runtime for dense stages. The runtime runs the whole
// graph, and calls back into the executor at each lookup.
//
// torch_adapter.cpp is compiled against this file on the user's machine, so it includes no other
// header of ours.
#pragma once

#include <cstdint>
#include <memory>
#include <string>
#include <vector>

namespace hotrow::executor {

// The numbers are ONNX's.
enum class DataType : int32_t {
  kFloat32 = 1,
  kUint8 = 2,
  kInt8 = 3,
  kInt16 = 5,
  kInt32 = 6,
  kInt64 = 7,
  kString = 8,  // Only a raw input has this type, and it never reaches a session.
  kBool = 9,
  kFloat16 = 10,
  kFloat64 = 11,
  kBfloat16 = 16,
  kFloat8 = 17,  // E4M3. Only a weight or a lookup's output has this type.
};

using Shape = std::vector<int64_t>;

// A view of memory that something else owns.
struct Tensor {
  DataType type;
  Shape shape;
  void* data;
  // The distance between elements. Only a lookup's keys may have another than 1.
  int64_t stride = 1;
  // The distance between a matrix's rows, if it has gaps. Only a lookup's output may.
  int64_t row_stride = 0;
  // For a lookup's output in FP8: the FP16 value, on the same device, that divides its rows.
  const void* fp8_scale = nullptr;
};
using Tensors = std::vector<Tensor>;

// `node` is a position in the program's list of lookup nodes, or of interaction nodes.
class Lookups {
 public:
  virtual ~Lookups() = default;
  // `inputs` has each lookup's keys, followed by its offsets and weights if it has them. Each
  // output has the shape [rows, width].
  virtual void look_up(int64_t node, const Tensors& inputs, const Tensors& outputs) = 0;
  virtual void interact(int64_t node, const Tensor& keys, const Tensor& dense,
                        const Tensor& output) = 0;
};

// A graph that is ready to run on one device. One thread uses it at a time.
class Session {
 public:
  virtual ~Session() = default;
  // The outputs are contiguous, and valid until the next run. On a GPU the work is only queued.
  virtual Tensors run(const Tensors& inputs, Lookups& lookups) = 0;
  // While this is on, runs take their GPU memory from a pool that is kept until the session ends.
  // A CUDA graph that captures such a run can therefore go on using the same addresses.
  virtual void use_private_pool(bool /*is_on*/) {}
};

constexpr int kCpu = -1;

struct CompiledSessionOptions {
  std::string library;  // What AOTInductor compiled.
  int device;
  void* stream;
  Tensors weights;  // They follow the request's inputs as arguments of the compiled code.
  size_t outputs;
};

// The adapter's one entry point. The caller owns the result.
using OpenCompiledSession = Session*(const CompiledSessionOptions& options);

}  // namespace hotrow::executor
