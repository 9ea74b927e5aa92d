#include "backend/executor/encoder/unicode.h"

#include <algorithm>
#include <nlohmann/json.hpp>

namespace hotrow::executor {
namespace {

// Hangul syllables compose by arithmetic, from a leading consonant, a vowel and an optional
// trailing consonant. Trailing consonant 0 stands for none.
constexpr char32_t kFirstSyllable = 0xAC00, kFirstLeading = 0x1100, kFirstVowel = 0x1161,
                   kNoTrailing = 0x11A7;
constexpr char32_t kLeadings = 19, kVowels = 21, kTrailings = 28;

uint64_t character_pair(char32_t first, char32_t second) { return uint64_t{first} << 32 | second; }

}  // namespace

std::optional<std::u32string> from_utf8(std::string_view bytes) {
  constexpr char32_t kLeast[] = {0, 0x80, 0x800, 0x10000};
  std::u32string text;
  for (size_t at = 0; at < bytes.size();) {
    const uint8_t lead = bytes[at++];
    const size_t further = (lead >= 0xC0) + (lead >= 0xE0) + (lead >= 0xF0);
    if (lead >> 6 == 2 || lead >= 0xF8 || further > bytes.size() - at) return {};
    char32_t character = further ? lead & (0x3F >> further) : lead;
    for (size_t i = 0; i < further; ++i) {
      const uint8_t next = bytes[at++];
      if (next >> 6 != 2) return {};
      character = character << 6 | (next & 0x3F);
    }
    const bool is_surrogate = character >= 0xD800 && character < 0xE000;
    if (character < kLeast[further] || character > 0x10FFFF || is_surrogate) return {};
    text += character;
  }
  return text;
}

std::string to_utf8(std::u32string_view text) {
  constexpr uint8_t kLeads[] = {0, 0xC0, 0xE0, 0xF0};
  std::string bytes;
  for (const char32_t character : text) {
    int further = (character >= 0x80) + (character >= 0x800) + (character >= 0x10000);
    bytes += static_cast<char>(kLeads[further] | character >> 6 * further);
    while (further-- > 0) bytes += static_cast<char>(0x80 | (character >> 6 * further & 0x3F));
  }
  return bytes;
}

Normaliser::Normaliser(const nlohmann::json& tables) {
  using Rows = std::vector<std::vector<uint32_t>>;
  for (const auto& row : tables.at("classes").get<Rows>()) classes_[row.at(0)] = row.at(1);
  for (const auto& row : tables.at("decompositions").get<Rows>()) {
    const char32_t character = row.at(0);
    decompositions_[character].assign(row.begin() + 1, row.end());
  }
  for (const auto& row : tables.at("composites").get<Rows>()) {
    composites_[character_pair(row.at(1), row.at(2))] = row.at(0);
  }
}

int Normaliser::combining_class(char32_t character) const {
  const auto found = classes_.find(character);
  return found == classes_.end() ? 0 : found->second;
}

// Hangul syllables stay whole, since they would only be composed again.
std::u32string Normaliser::decomposed(std::u32string_view text) const {
  std::u32string parts;
  for (const char32_t character : text) {
    const auto found = decompositions_.find(character);
    if (found == decompositions_.end()) {
      parts += character;
    } else {
      parts += found->second;
    }
  }
  const auto is_mark = [&](char32_t character) { return combining_class(character) != 0; };
  for (auto end = parts.begin(); end != parts.end();) {
    const auto marks = std::find_if(end, parts.end(), is_mark);
    end = std::find_if_not(marks, parts.end(), is_mark);
    std::stable_sort(marks, end, [&](char32_t first, char32_t second) {
      return combining_class(first) < combining_class(second);
    });
  }
  return parts;
}

char32_t Normaliser::composite(char32_t first, char32_t second) const {
  // These are unsigned, so a character below its range wraps to above it.
  const char32_t leading = first - kFirstLeading, vowel = second - kFirstVowel;
  if (leading < kLeadings && vowel < kVowels) {
    return kFirstSyllable + (leading * kVowels + vowel) * kTrailings;
  }
  const char32_t syllable = first - kFirstSyllable, trailing = second - kNoTrailing;
  const bool is_open = syllable < kLeadings * kVowels * kTrailings && syllable % kTrailings == 0;
  if (is_open && trailing > 0 && trailing < kTrailings) return first + trailing;
  const auto found = composites_.find(character_pair(first, second));
  return found == composites_.end() ? 0 : found->second;
}

std::u32string Normaliser::nfc(std::u32string_view text) const {
  std::u32string result;
  std::optional<size_t> starter;
  for (const char32_t character : decomposed(text)) {
    const int own_class = combining_class(character);
    // A mark of the same class in between blocks a character from the last starter.
    if (starter && (*starter + 1 == result.size() || combining_class(result.back()) < own_class)) {
      if (const char32_t joined = composite(result[*starter], character)) {
        result[*starter] = joined;
        continue;
      }
    }
    if (own_class == 0) starter = result.size();
    result += character;
  }
  return result;
}

}  // namespace hotrow::executor
