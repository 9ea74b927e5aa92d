#include "backend/executor/encoder/raw_values.h"

#include <algorithm>
#include <cstring>

#include "core/base/error.h"

namespace hotrow::executor {

RawValues::RawValues(const TensorSpec& spec, const Input& input) : type_(spec.type) {
  const auto is_allowed = [](int64_t size, int64_t declared) {
    return size >= 0 && (declared == kDynamic || declared == size);
  };
  const Shape& shape = input.shape;
  if (!std::equal(shape.begin(), shape.end(), spec.shape.begin(), spec.shape.end(), is_allowed)) {
    fail("input ", spec.name, ": found shape ", describe(shape), ", expected ",
         describe(spec.shape));
  }
  size_t size = 0;
  for (const Input::Part& part : input.parts) size += part.size;
  if (input.parts.size() == 1) {
    data_ = {reinterpret_cast<const char*>(input.parts[0].data), size};
  } else {
    joined_.reset(new char[size]);
    input.copy_to(joined_.get(), 0, size);
    data_ = {joined_.get(), size};
  }
  // Every element takes at least a byte, so this also bounds what a false shape can allocate.
  bool matches = true;
  for (const int64_t length : shape) matches &= !__builtin_mul_overflow(count_, length, &count_);
  matches = matches && count_ <= size &&
            (type_ == DataType::kString ? split_strings() : count_ * size_of(type_) == size);
  if (!matches) fail("input ", spec.name, ": its data does not match its shape ", describe(shape));
}

bool RawValues::split_strings() {
  std::string_view rest = data_;
  uint32_t length = 0;
  strings_.reserve(std::min(count_, rest.size() / sizeof length));
  while (strings_.size() < count_) {
    if (rest.size() < sizeof length) return false;
    std::memcpy(&length, rest.data(), sizeof length);
    rest.remove_prefix(sizeof length);
    if (rest.size() < length) return false;
    strings_.push_back(rest.substr(0, length));
    rest.remove_prefix(length);
  }
  return rest.empty();
}

// A caller's data need not be aligned.
template <typename T>
T RawValues::element(size_t position) const {
  T value;
  std::memcpy(&value, data_.data() + position * sizeof value, sizeof value);
  return value;
}

std::string_view RawValues::text(size_t position, std::string& storage) const {
  if (type_ == DataType::kString) return strings_[position];
  return storage = std::to_string(integer(position));
}

int64_t RawValues::integer(size_t position) const {
  switch (type_) {
    case DataType::kInt64:
      return element<int64_t>(position);
    case DataType::kInt32:
      return element<int32_t>(position);
    case DataType::kInt16:
      return element<int16_t>(position);
    case DataType::kInt8:
      return element<int8_t>(position);
    case DataType::kUint8:
      return element<uint8_t>(position);
    default:
      fail("expected an integer type, not ", name_of(type_));
  }
}

double RawValues::number(size_t position) const {
  if (type_ != DataType::kFloat64) fail("expected float64, not ", name_of(type_));
  return element<double>(position);
}

}  // namespace hotrow::executor
