// Sizes of tensors, and the form in which requests reach the executor.
#pragma once

#include <cstddef>
#include <cstdlib>

#include "backend/executor/session.h"

namespace hotrow::executor {

constexpr int64_t kDynamic = -1;
// Each tensor in a shared buffer starts at a multiple of this, as compiled code expects.
constexpr size_t kAlignment = 256;

// Types are named as NumPy names them.
DataType data_type_named(const std::string& name);
const char* name_of(DataType type);
size_t size_of(DataType type);

int64_t element_count(const Shape& shape);
std::string describe(const Shape& shape);

inline size_t byte_count(DataType type, const Shape& shape) {
  return size_of(type) * element_count(shape);
}
inline size_t byte_count(const Tensor& tensor) { return byte_count(tensor.type, tensor.shape); }
// The size of one entry along the axis before `axis`.
inline size_t bytes_from_axis(DataType type, const Shape& shape, size_t axis) {
  size_t bytes = size_of(type);
  for (; axis < shape.size(); ++axis) bytes *= shape[axis];
  return bytes;
}
inline std::byte* bytes_of(const Tensor& tensor) { return static_cast<std::byte*>(tensor.data); }
inline size_t aligned(size_t bytes) { return (bytes + kAlignment - 1) / kAlignment * kAlignment; }

// The size of a buffer that holds the tensors one after another, each of them aligned.
size_t packed_size(const Tensors& tensors);
// Points the tensors at their places in such a buffer.
void pack_into(std::byte* buffer, Tensors& tensors);

// One input of a request, in host memory. A server may receive it in several parts.
struct Input {
  struct Part {
    const std::byte* data;
    size_t size;
  };

  Shape shape;
  std::vector<Part> parts;

  // Copies `size` bytes, starting at `offset` in the whole input.
  void copy_to(void* destination, size_t offset, size_t size) const;
};

// The inputs are in the order of the program's, and have its types.
using Request = std::vector<Input>;

// Aligned host memory that grows as needed.
class HostBuffer {
 public:
  // Growing loses the contents.
  std::byte* reserve(size_t bytes);

 private:
  std::unique_ptr<std::byte, void (*)(void*)> data_{nullptr, std::free};
  size_t capacity_ = 0;
};

}  // namespace hotrow::executor
