// The elements of one input as a caller sent it, checked against its declared shape.
#pragma once

#include <string_view>

#include "backend/executor/program.h"

namespace hotrow::executor {

// It holds views of the input's memory.
class RawValues {
 public:
  // Strings are in Triton's format, in which each follows its length as 4 little-endian bytes.
  // Fails unless the data holds exactly the elements of the input's shape.
  RawValues(const TensorSpec& spec, const Input& input);

  size_t count() const { return count_; }
  // An integer is written in decimal into `storage`, as tf.strings.as_string writes it.
  std::string_view text(size_t position, std::string& storage) const;
  int64_t integer(size_t position) const;
  double number(size_t position) const;

 private:
  bool split_strings();
  template <typename T>
  T element(size_t position) const;

  DataType type_;
  size_t count_ = 1;
  std::unique_ptr<char[]> joined_;  // The data, if it came in several parts.
  std::string_view data_;
  std::vector<std::string_view> strings_;
};

}  // namespace hotrow::executor
