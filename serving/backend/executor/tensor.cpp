#include "backend/executor/tensor.h"

#include <algorithm>
#include <cstring>

#include "core/base/error.h"

namespace hotrow::executor {
namespace {

struct TypeInfo {
  DataType type;
  const char* name;
  size_t size;
};

constexpr TypeInfo kTypes[] = {
    {DataType::kFloat32, "float32", 4}, {DataType::kInt64, "int64", 8},
    {DataType::kInt32, "int32", 4},     {DataType::kFloat16, "float16", 2},
    {DataType::kBool, "bool", 1},       {DataType::kUint8, "uint8", 1},
    {DataType::kInt8, "int8", 1},       {DataType::kInt16, "int16", 2},
    {DataType::kFloat64, "float64", 8}, {DataType::kBfloat16, "bfloat16", 2},
    {DataType::kString, "string", 1},   {DataType::kFloat8, "float8_e4m3fn", 1},
};

const TypeInfo& info_of(DataType type) {
  for (const TypeInfo& info : kTypes) {
    if (info.type == type) return info;
  }
  fail("the executor does not support ONNX's tensor type ", static_cast<int>(type));
}

}  // namespace

DataType data_type_named(const std::string& name) {
  for (const TypeInfo& info : kTypes) {
    if (info.name == name) return info.type;
  }
  fail("the executor does not support tensors of type ", name);
}

const char* name_of(DataType type) { return info_of(type).name; }

size_t size_of(DataType type) { return info_of(type).size; }

int64_t element_count(const Shape& shape) {
  int64_t count = 1;
  for (const int64_t size : shape) count *= size;
  return count;
}

std::string describe(const Shape& shape) {
  std::string text;
  for (const int64_t size : shape) text += (text.empty() ? "" : ", ") + std::to_string(size);
  return "[" + text + "]";
}

size_t packed_size(const Tensors& tensors) {
  size_t size = 0;
  for (const Tensor& tensor : tensors) size += aligned(byte_count(tensor));
  return size;
}

void pack_into(std::byte* buffer, Tensors& tensors) {
  for (Tensor& tensor : tensors) {
    tensor.data = buffer;
    buffer += aligned(byte_count(tensor));
  }
}

void Input::copy_to(void* destination, size_t offset, size_t size) const {
  auto* next = static_cast<std::byte*>(destination);
  for (const Part& part : parts) {
    if (size == 0) return;
    if (offset >= part.size) {
      offset -= part.size;
      continue;
    }
    const size_t taken = std::min(size, part.size - offset);
    std::memcpy(next, part.data + offset, taken);
    next += taken;
    size -= taken;
    offset = 0;
  }
}

std::byte* HostBuffer::reserve(size_t bytes) {
  if (data_ && bytes <= capacity_) return data_.get();
  data_.reset();
  capacity_ = aligned(bytes + 1);
  data_.reset(static_cast<std::byte*>(std::aligned_alloc(kAlignment, capacity_)));
  if (!data_) throw std::bad_alloc();
  return data_.get();
}

}  // namespace hotrow::executor
