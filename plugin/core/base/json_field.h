#pragma once

#include <nlohmann/json.hpp>
#include <optional>
#include <string>
#include <vector>

#include "core/base/error.h"

namespace hotrow {

using Json = nlohmann::json;

// Reads a file in UTF-8, or in UTF-16 with a byte order mark, as Windows tools write.
Json read_json(const std::string& path);

// A JSON value that knows where it came from, for error messages.
class Field {
 public:
  Field(const Json& value, std::string place) : value_(value), place_(std::move(place)) {}

  [[noreturn]] void reject(const std::string& expected) const {
    fail(place_, ": found ", describe(), ", expected ", expected);
  }

  // Like reject, but does not quote the value, which may hold a password.
  [[noreturn]] void reject_unquoted(const char* found, const char* expected) const {
    fail(place_, ": found ", found, ", expected ", expected);
  }

  std::optional<Field> optional(const char* key) const {
    if (value_.is_string()) reject_unquoted("a string", "an object");
    if (!value_.is_object()) reject("an object");
    if (!value_.contains(key) || value_[key].is_null()) return std::nullopt;
    return Field(value_[key], place_ + (place_.back() == ':' ? " " : ".") + key);
  }

  Field required(const char* key) const {
    if (auto field = optional(key)) return *field;
    fail(place_, " lacks the required key ", key);
  }

  std::vector<Field> items(size_t fewest, size_t most = SIZE_MAX) const {
    if (!value_.is_array()) reject("a list");
    if (value_.size() < fewest) reject(concat("at least ", fewest));
    if (value_.size() > most) reject(concat("at most ", most));
    std::vector<Field> fields;
    for (const Json& item : value_) {
      fields.emplace_back(item, concat(place_, '[', fields.size(), ']'));
    }
    return fields;
  }

  bool boolean() const {
    if (!value_.is_boolean()) reject("true or false");
    return value_.get<bool>();
  }

  std::string text() const {
    if (!value_.is_string() || value_.get<std::string>().empty()) reject("a non-empty string");
    return value_.get<std::string>();
  }

  // Returns the enumerator at the value's position in `names`.
  template <typename Enum, size_t N>
  Enum choice(const char* const (&names)[N]) const {
    std::string all;
    for (size_t i = 0; i < N; ++i) {
      if (value_ == names[i]) return static_cast<Enum>(i);
      all += concat(i ? ", " : "", names[i]);
    }
    reject("one of " + all);
  }

 private:
  std::string describe() const {
    constexpr size_t kLongestQuote = 60;
    if (value_.is_array()) return concat("a list of ", value_.size());
    if (value_.is_object()) return "an object";
    const std::string ascii = value_.dump(-1, ' ', true);
    return ascii.size() <= kLongestQuote ? ascii : ascii.substr(0, kLongestQuote) + "...";
  }

  const Json& value_;
  std::string place_;
};

}  // namespace hotrow
