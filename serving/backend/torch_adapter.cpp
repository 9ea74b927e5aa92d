// Runs what AOTInductor compiled, and implements the custom operators that the compiled code calls.
//
// This is the only code that uses PyTorch's C++ interface, which changes with every release. It is
// therefore not built with the package: serving/runtimes/compiling/ builds it on the user's machine
// for the installed PyTorch, and the executor loads it at run time.
#include <ATen/Context.h>
#include <ATen/ops/_addmm_activation.h>
#include <ATen/ops/empty.h>
#include <ATen/ops/from_blob.h>
#include <dlfcn.h>
#include <torch/csrc/inductor/aoti_runtime/interface.h>

#include <exception>
#include <map>
#include <stdexcept>

#include "backend/executor/session.h"

#ifdef HOTROW_WITH_CUDA
#include <ATen/cuda/CUDAGraph.h>
#include <c10/cuda/CUDACachingAllocator.h>

#include "backend/product_launcher.h"
#define SHIM(name) aoti_torch_cuda_##name
#else
#define SHIM(name) aoti_torch_cpu_##name
#endif

#define EXPORTED extern "C" __attribute__((visibility("default")))

namespace hotrow::executor {
namespace {

constexpr std::pair<DataType, at::ScalarType> kTypes[] = {
    {DataType::kFloat32, at::kFloat},
    {DataType::kFloat16, at::kHalf},
    {DataType::kInt64, at::kLong},
    {DataType::kInt32, at::kInt},
    {DataType::kBool, at::kBool},
    {DataType::kUint8, at::kByte},
    {DataType::kInt8, at::kChar},
    {DataType::kInt16, at::kShort},
    {DataType::kFloat64, at::kDouble},
    {DataType::kBfloat16, at::kBFloat16},
    {DataType::kFloat8, at::kFloat8_e4m3fn},
};

// An operator's `type` is a position in this list.
constexpr at::ScalarType kOutputTypes[] = {at::kHalf, at::kBFloat16, at::kFloat8_e4m3fn,
                                           at::kFloat};

at::ScalarType to_torch(DataType type) {
  for (const auto& [ours, theirs] : kTypes) {
    if (ours == type) return theirs;
  }
  throw std::runtime_error("the compiled code cannot take an input of this type");
}

DataType from_torch(at::ScalarType type) {
  for (const auto& [ours, theirs] : kTypes) {
    if (theirs == type) return ours;
  }
  throw std::runtime_error("the compiled code made a tensor of an unsupported type");
}

// The tensor must be contiguous, or have one axis.
Tensor view_of(const at::Tensor& tensor) {
  return {from_torch(tensor.scalar_type()), tensor.sizes().vec(), tensor.data_ptr(),
          tensor.is_contiguous() ? 1 : tensor.stride(0)};
}

// A handle is a pointer to an at::Tensor on the heap.
at::Tensor& tensor_of(AtenTensorHandle handle) { return *reinterpret_cast<at::Tensor*>(handle); }

AtenTensorHandle new_handle(at::Tensor tensor) {
  return reinterpret_cast<AtenTensorHandle>(new at::Tensor(std::move(tensor)));
}

// The kernels of a session's fused products, which lie in the folder of its compiled code.
struct Products {
  std::string folder;
  void* stream;
#ifdef HOTROW_WITH_CUDA
  std::map<int64_t, ProductLauncher> loaded = {};
#endif
};

// Compiled code calls the operators on the thread that runs it, which is how they find this.
struct CurrentRun {
  Lookups& lookups;
  Products& products;
  std::exception_ptr failure;
};
thread_local CurrentRun* current_run = nullptr;

// Keeps the exception for the caller, since compiled code would print it and lose its type.
template <typename Work>
bool succeeds(Work work) {
  try {
    work();
    return true;
  } catch (...) {
    current_run->failure = std::current_exception();
    return false;
  }
}

template <typename Make>
AOTITorchError make_output(AtenTensorHandle* output, Make make) {
  return succeeds([&] { *output = new_handle(make()); }) ? AOTI_TORCH_SUCCESS : AOTI_TORCH_FAILURE;
}

// After a failed lookup the compiled code runs on, over rows that mean nothing. That is safe, as it
// checks every index, and its outputs are discarded.
template <typename Work>
void fill_unless_failed(Work work) {
  if (!current_run->failure) succeeds(work);
}

class CompiledSession final : public Session {
 public:
  explicit CompiledSession(const CompiledSessionOptions& options)
      : device_(options.device == kCpu ? at::Device(at::kCPU)
                                       : at::Device(at::kCUDA, options.device)),
        stream_(options.stream),
        output_count_(options.outputs),
        products_{options.library.substr(0, options.library.rfind('/')), options.stream} {
    void* library = dlopen(options.library.c_str(), RTLD_NOW | RTLD_LOCAL);
    if (!library) throw std::runtime_error(dlerror());
#define FIND(name) reinterpret_cast<decltype(&name)>(dlsym(library, #name))
    run_ = FIND(AOTInductorModelContainerRunSingleThreaded);
    delete_ = FIND(AOTInductorModelContainerDelete);
    const auto create = FIND(AOTInductorModelContainerCreateWithDevice);
#undef FIND
    for (const Tensor& weight : options.weights) weights_.push_back(wrap(weight));
    const std::string& folder = products_.folder;
    if (!run_ || !delete_ || !create ||
        create(&container_, 1, device_.str().c_str(), folder.c_str()) != AOTI_RUNTIME_SUCCESS) {
      throw std::runtime_error("cannot start the compiled code in " + options.library);
    }
  }

  ~CompiledSession() override {
    outputs_.clear();
    delete_(container_);
#ifdef HOTROW_WITH_CUDA
    if (pool_uses_ == 0) return;
    try {
      while (pool_uses_-- > 0) c10::cuda::CUDACachingAllocator::releasePool(device_.index(), pool_);
      c10::cuda::CUDACachingAllocator::emptyCache(pool_);
    } catch (const std::exception&) {
      // The GPU has failed, so its memory is lost anyway.
    }
#endif
  }

  Tensors run(const Tensors& inputs, Lookups& lookups) override {
    outputs_.clear();
    std::vector<at::Tensor> wrapped;
    for (const Tensor& input : inputs) wrapped.push_back(wrap(input));
    // The compiled code takes over the handles of its arguments.
    std::vector<AtenTensorHandle> arguments, results(output_count_);
    for (at::Tensor& input : wrapped) arguments.push_back(new_handle(std::move(input)));
    for (const at::Tensor& weight : weights_) arguments.push_back(new_handle(weight));

    const at::NoTF32Guard exact_products;  // The host program may have allowed TF32 for itself.
    CurrentRun run{lookups, products_, nullptr};
    current_run = &run;
    const auto status =
        run_(container_, arguments.data(), arguments.size(), results.data(), results.size(),
             static_cast<AOTInductorStreamHandle>(stream_), nullptr);
    for (const AtenTensorHandle result : results) {
      if (result) outputs_.emplace_back(&tensor_of(result));
    }
    if (run.failure) std::rethrow_exception(run.failure);
    if (status != AOTI_RUNTIME_SUCCESS) {
      throw std::runtime_error("the compiled code failed, and printed the cause to standard error");
    }
    Tensors views;
    for (const auto& output : outputs_) {
      if (!output->is_contiguous()) throw std::runtime_error("an output is not contiguous");
      views.push_back(view_of(*output));
    }
    return views;
  }

#ifdef HOTROW_WITH_CUDA
  void use_private_pool(bool is_on) override {
    namespace allocator = c10::cuda::CUDACachingAllocator;
    if (!is_on) return allocator::endAllocateToPool(device_.index(), pool_);
    at::globalContext().lazyInitDevice(at::kCUDA);
    allocator::beginAllocateToPool(device_.index(), pool_,
                                   [own = stream_](cudaStream_t stream) { return stream == own; });
    ++pool_uses_;
  }
#endif

 private:
  at::Tensor wrap(const Tensor& tensor) const {
    return at::for_blob(tensor.data, tensor.shape)
        .options(at::TensorOptions(device_).dtype(to_torch(tensor.type)))
        .target_device(device_)
        .make_tensor();
  }

  const at::Device device_;
  void* const stream_;
  const size_t output_count_;
  Products products_;
  decltype(&AOTInductorModelContainerRunSingleThreaded) run_;
  decltype(&AOTInductorModelContainerDelete) delete_;
  AOTInductorModelContainerHandle container_ = nullptr;
  std::vector<at::Tensor> weights_;
  std::vector<std::unique_ptr<at::Tensor>> outputs_;
#ifdef HOTROW_WITH_CUDA
  const c10::MempoolId_t pool_ = at::cuda::graph_pool_handle();
  int64_t pool_uses_ = 0;
#endif
};

}  // namespace

EXPORTED Session* hotrow_open_session(const CompiledSessionOptions& options) {
  return new CompiledSession(options);
}

// The operators below are declared in serving/runtimes/compiling/custom_operators.py.

// `layout` has the start, the rows, the width and the distance between rows of each lookup's part
// of the one output. If that is in FP8, the last input is its scale.
EXPORTED AOTITorchError SHIM(hotrow_look_up)(int64_t node, const AtenTensorHandle* inputs,
                                             int64_t input_count, const int64_t* layout,
                                             int64_t layout_size, const int64_t* shape,
                                             int64_t rank, int64_t type, AtenTensorHandle* output) {
  return make_output(output, [&] {
    const auto options = tensor_of(inputs[0]).options().dtype(kOutputTypes[type]);
    at::Tensor flat = at::empty(at::IntArrayRef(shape, rank), options);
    fill_unless_failed([&] {
      Tensors arguments, parts;
      for (int64_t i = 0; i < input_count; ++i) arguments.push_back(view_of(tensor_of(inputs[i])));
      const bool is_fp8 = flat.scalar_type() == at::kFloat8_e4m3fn;
      for (const int64_t* part = layout; part < layout + layout_size; part += 4) {
        void* data = static_cast<char*>(flat.data_ptr()) + part[0] * flat.element_size();
        parts.push_back({from_torch(flat.scalar_type()), {part[1], part[2]}, data});
        if (part[3] != part[2]) parts.back().row_stride = part[3];
        if (is_fp8) parts.back().fp8_scale = arguments.back().data;
      }
      current_run->lookups.look_up(node, arguments, parts);
    });
    return flat;
  });
}

EXPORTED AOTITorchError SHIM(hotrow_interact)(int64_t node, AtenTensorHandle keys,
                                              AtenTensorHandle dense, int64_t columns,
                                              AtenTensorHandle* output) {
  return make_output(output, [&] {
    const at::Tensor key_rows = tensor_of(keys).contiguous();
    const at::Tensor dense_rows = tensor_of(dense).contiguous();
    at::Tensor result = at::empty({dense_rows.size(0), columns}, dense_rows.options());
    fill_unless_failed([&] {
      current_run->lookups.interact(node, view_of(key_rows), view_of(dense_rows), view_of(result));
    });
    return result;
  });
}

// cuBLASLt applies the bias and the ReLU inside the product. Inductor would add a kernel for them.
EXPORTED AOTITorchError SHIM(hotrow_linear_relu)(AtenTensorHandle x, AtenTensorHandle weight,
                                                 AtenTensorHandle bias, AtenTensorHandle* output) {
  return make_output(output, [&] {
    return at::_addmm_activation(tensor_of(bias), tensor_of(x), tensor_of(weight).t());
  });
}

#ifdef HOTROW_WITH_CUDA
// `matrices` has x, the weight, and any multiplier and addend.
EXPORTED AOTITorchError SHIM(hotrow_product)(int64_t number, const AtenTensorHandle* matrices,
                                             int64_t count, AtenTensorHandle factors, int64_t type,
                                             AtenTensorHandle* output) {
  return make_output(output, [&] {
    const at::Tensor &x = tensor_of(matrices[0]), &weight = tensor_of(matrices[1]);
    const at::Tensor result =
        at::empty({x.size(0), weight.size(0)}, x.options().dtype(kOutputTypes[type]));
    ProductLauncher::Matrices views;
    std::vector<at::Tensor> kept;
    for (int64_t i = 0; i < std::ssize(views); ++i) {
      at::Tensor& matrix = kept.emplace_back(i < count ? tensor_of(matrices[i]) : result);
      const int64_t bytes = matrix.element_size(), row_bytes = matrix.stride(0) * bytes;
      const bool is_aligned =
          (reinterpret_cast<uintptr_t>(matrix.data_ptr()) | row_bytes) % 16 == 0;
      if (!is_aligned || matrix.stride(1) != 1 || matrix.stride(0) < matrix.size(1)) {
        matrix = at::empty(matrix.sizes(), matrix.options()).copy_(matrix);
      }
      views[i] = {matrix.data_ptr(),
                  {int32_t(matrix.size(0)), int32_t(matrix.size(1))},
                  {matrix.stride(0), 1},
                  bytes};
    }
    Products& products = current_run->products;
    const auto& launcher =
        products.loaded.try_emplace(number, products.folder, number).first->second;
    launcher.launch(views, tensor_of(factors).data_ptr(), products.stream);
    return result;
  });
}
#endif

}  // namespace hotrow::executor
