#pragma once

#include <map>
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

  bool flag(const char* key, bool fallback) const {
    const auto field = optional(key);
    return field ? field->boolean() : fallback;
  }

  bool boolean() const {
    if (!value_.is_boolean()) reject("true or false");
    return value_.get<bool>();
  }

  double number(double lowest, double highest) const {
    if (!value_.is_number() || value_.get<double>() < lowest || value_.get<double>() > highest) {
      reject(concat("a number from ", lowest, " to ", highest));
    }
    return value_.get<double>();
  }

  int64_t integer(int64_t lowest, int64_t highest = INT64_MAX) const {
    if (!value_.is_number_integer() || value_.get<int64_t>() < lowest ||
        value_.get<int64_t>() > highest) {
      reject(concat("an integer from ", lowest, " to ", highest));
    }
    return value_.get<int64_t>();
  }

  std::string text() const {
    if (!value_.is_string() || value_.get<std::string>().empty()) reject("a non-empty string");
    return value_.get<std::string>();
  }

  std::string name() const {
    const std::string name = text();
    const char* allowed = "abcdefghijklmnopqrstuvwxyzABCDEFGHIJKLMNOPQRSTUVWXYZ0123456789_-";
    if (name.size() > 120 || name.find_first_not_of(allowed) != std::string::npos) {
      reject("1 to 120 letters, digits, '_' or '-'");
    }
    return name;
  }

  // These return an optional key's checked value, or `fallback` if the key is absent.
  int64_t integer_or(const char* key, int64_t fallback, int64_t lowest) const {
    const auto field = optional(key);
    return field ? field->integer(lowest) : fallback;
  }

  double number_or(const char* key, double fallback, double lowest, double highest) const {
    const auto field = optional(key);
    return field ? field->number(lowest, highest) : fallback;
  }

  template <typename Enum, size_t N>
  Enum choice_or(const char* key, Enum fallback, const char* const (&names)[N]) const {
    const auto field = optional(key);
    return field ? field->choice<Enum>(names) : fallback;
  }

  // Accepts the full unsigned range, because HPS writes 2^64 - 1 for "no limit".
  uint64_t unsigned_integer() const {
    if (!value_.is_number_unsigned() || value_ == 0) reject("a positive 64-bit integer");
    return value_.get<uint64_t>();
  }

  std::string dump() const { return value_.dump(); }

  // Returns the enumerator that the value names, either through `names` or through `aliases`.
  template <typename Enum, size_t N>
  Enum choice(const char* const (&names)[N], const std::map<std::string, Enum>& aliases) const {
    const auto alias = value_.is_string() ? aliases.find(value_.get<std::string>()) : aliases.end();
    return alias == aliases.end() ? choice<Enum>(names) : alias->second;
  }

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
