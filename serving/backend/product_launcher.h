// Launches the kernels that serving/runtimes/compiling/products.py compiled for one fused product.
// It is built as part of torch_adapter.cpp.
#pragma once

#include <cuda.h>
#include <dlfcn.h>

#include <algorithm>
#include <array>
#include <cstdint>
#include <fstream>
#include <memory>
#include <stdexcept>
#include <string>
#include <vector>

namespace hotrow::executor {

// The driver is opened at run time, because a toolkit may have no library to link against.
inline void* driver_function(const char* name) {
  static void* const driver = dlopen("libcuda.so.1", RTLD_NOW | RTLD_LOCAL);
  void* function = driver ? dlsym(driver, name) : nullptr;
  if (!function) throw std::runtime_error(std::string("the CUDA driver has no ") + name);
  return function;
}

inline void check_driver(CUresult status, const char* name) {
  if (status == CUDA_SUCCESS) return;
  throw std::runtime_error(std::string(name) + " failed with CUDA error " + std::to_string(status));
}

#define HOTROW_CALL_DRIVER(name, ...) \
  check_driver(reinterpret_cast<decltype(&name)>(driver_function(#name))(__VA_ARGS__), #name)

class ProductLauncher {
 public:
  // Its address and its rows are aligned to 16 bytes.
  struct Matrix {
    void* data;
    int32_t shape[2];
    int64_t strides[2];  // In elements.
    int64_t element_size;
  };
  // These are x, the weight, the multiplier, the addend and the output.
  using Matrices = std::array<Matrix, 5>;

  // The file has a line for each kernel, with the fields of Kernel, and the largest batches first.
  ProductLauncher(const std::string& folder, int64_t product) {
    const std::string path = folder + "/product-" + std::to_string(product) + ".txt";
    std::ifstream lines(path);
    for (std::string file, name; lines >> file >> name;) {
      Kernel& kernel = kernels_.emplace_back();
      lines >> kernel.least_rows >> kernel.tile_rows >> kernel.tile_columns >>
          kernel.most_programs >> kernel.threads >> kernel.shared_bytes;
      for (Box& box : kernel.boxes) lines >> box.sizes[1] >> box.sizes[0] >> box.swizzle;
      if (!lines) throw std::runtime_error(path + " is damaged");
      CUmodule module;
      HOTROW_CALL_DRIVER(cuModuleLoad, &module, (folder + "/" + file).c_str());
      kernel.module.reset(module);
      HOTROW_CALL_DRIVER(cuModuleGetFunction, &kernel.function, module, name.c_str());
      HOTROW_CALL_DRIVER(cuFuncSetAttribute, kernel.function,
                         CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES, kernel.shared_bytes);
    }
    if (kernels_.empty()) throw std::runtime_error("cannot read " + path);
  }

  void launch(Matrices matrices, const void* factors, void* stream) const {
    int32_t rows = matrices[0].shape[0], depth = matrices[0].shape[1], size = matrices[1].shape[0];
    if (rows == 0) return;
    const Kernel* kernel = kernels_.data();
    while (rows < kernel->least_rows && kernel != &kernels_.back()) ++kernel;

    // Triton passes a descriptor as its tensor map, its shape and its strides.
    alignas(128) CUtensorMap maps[std::tuple_size_v<Matrices>];
    std::vector<void*> arguments;
    for (size_t i = 0; i < matrices.size(); ++i) {
      Matrix& matrix = matrices[i];
      encode(maps[i], matrix, kernel->boxes[i]);
      arguments.insert(arguments.end(), {maps + i, matrix.shape, matrix.shape + 1, matrix.strides,
                                         matrix.strides + 1});
    }
    void* no_scratch = nullptr;
    arguments.insert(arguments.end(), {&factors, &rows, &size, &depth, &no_scratch, &no_scratch});
    const int tiles =
        ((rows - 1) / kernel->tile_rows + 1) * ((size - 1) / kernel->tile_columns + 1);
    const int programs = kernel->most_programs ? std::min(tiles, kernel->most_programs) : tiles;
    HOTROW_CALL_DRIVER(cuLaunchKernel, kernel->function, programs, 1, 1, kernel->threads, 1, 1,
                       kernel->shared_bytes, static_cast<CUstream>(stream), arguments.data(),
                       nullptr);
  }

 private:
  // The block that one copy moves. The driver lists the columns first.
  struct Box {
    cuuint32_t sizes[2];
    int swizzle;
  };
  struct Unload {
    void operator()(CUmodule module) const {
      // This fails only if the GPU has, and then the module is gone anyway.
      reinterpret_cast<decltype(&cuModuleUnload)>(driver_function("cuModuleUnload"))(module);
    }
  };
  struct Kernel {
    int least_rows, tile_rows, tile_columns;
    int most_programs;  // With 0, each tile has a program of its own.
    int threads, shared_bytes;
    std::array<Box, std::tuple_size_v<Matrices>> boxes;
    std::unique_ptr<CUmod_st, Unload> module;
    CUfunction function;
  };

  static void encode(CUtensorMap& map, const Matrix& matrix, const Box& box) {
    const cuuint64_t shape[] = {cuuint64_t(matrix.shape[1]), cuuint64_t(matrix.shape[0])};
    const cuuint64_t row_bytes = matrix.strides[0] * matrix.element_size;
    const cuuint32_t steps[] = {1, 1};
    const auto type =
        matrix.element_size == 1 ? CU_TENSOR_MAP_DATA_TYPE_UINT8 : CU_TENSOR_MAP_DATA_TYPE_UINT16;
    HOTROW_CALL_DRIVER(cuTensorMapEncodeTiled, &map, type, 2, matrix.data, shape, &row_bytes,
                       box.sizes, steps, CU_TENSOR_MAP_INTERLEAVE_NONE,
                       static_cast<CUtensorMapSwizzle>(box.swizzle),
                       CU_TENSOR_MAP_L2_PROMOTION_L2_128B, CU_TENSOR_MAP_FLOAT_OOB_FILL_NONE);
  }

  std::vector<Kernel> kernels_;
};

}  // namespace hotrow::executor
