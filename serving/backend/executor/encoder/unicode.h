// UTF-8, and Unicode's normalisation form C.
#pragma once

#include <nlohmann/json_fwd.hpp>
#include <optional>
#include <string>
#include <unordered_map>

namespace hotrow::executor {

// Returns nothing unless the bytes are well-formed UTF-8.
std::optional<std::u32string> from_utf8(std::string_view bytes);
std::string to_utf8(std::u32string_view text);

// Python writes the character data, so both sides follow one version of Unicode.
class Normaliser {
 public:
  explicit Normaliser(const nlohmann::json& tables);

  std::u32string nfc(std::u32string_view text) const;

 private:
  int combining_class(char32_t character) const;
  std::u32string decomposed(std::u32string_view text) const;
  // Returns 0 if the two do not compose.
  char32_t composite(char32_t first, char32_t second) const;

  std::unordered_map<char32_t, int> classes_;
  std::unordered_map<char32_t, std::u32string> decompositions_;
  std::unordered_map<uint64_t, char32_t> composites_;
};

}  // namespace hotrow::executor
