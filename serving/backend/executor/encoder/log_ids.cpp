#include "backend/executor/encoder/log_ids.h"

#include <algorithm>
#include <nlohmann/json.hpp>

#include "core/base/error.h"

namespace hotrow::executor {
namespace {

constexpr uint64_t kFnvPrime = 0x100000001B3;

// Matches a pattern from the left, a piece at a time.
struct IdScanner {
  std::string_view rest;

  // Takes one character if it is among these.
  bool take(std::string_view characters) {
    if (rest.empty() || characters.find(rest.front()) == std::string_view::npos) return false;
    rest.remove_prefix(1);
    return true;
  }

  // Takes all the digits from 0 to `highest`, and returns their number.
  size_t take_digits(char highest = '9') {
    size_t count = 0;
    while (count < rest.size() && rest[count] >= '0' && rest[count] <= highest) ++count;
    rest.remove_prefix(count);
    return count;
  }

  // Returns the number of zeros if the rest is a decimal mark and zeros, and otherwise 0.
  size_t zero_fraction() const {
    IdScanner ahead = *this;
    const size_t zeros = ahead.take(".,") ? ahead.take_digits('0') : 0;
    return ahead.rest.empty() ? zeros : 0;
  }
};

// As in 2.42E+05.
bool is_rounded_id(std::string_view id) {
  IdScanner scanner{id};
  scanner.take("-");
  if (scanner.take_digits() != 1 || (scanner.take(".,") && !scanner.take_digits())) return false;
  if (!scanner.take("eE") || !scanner.take("+")) return false;
  const size_t digits = scanner.take_digits();
  return (digits == 2 || digits == 3) && scanner.rest.empty();
}

// Writes 15,706 and 260.0 in plain digits, and leaves any other id as it is.
std::string_view in_plain_digits(std::string_view id, std::string& storage) {
  IdScanner scanner{id};
  const size_t sign = scanner.take("-"), leading = scanner.take_digits();
  if (leading == 0 || scanner.rest.empty()) return id;
  const std::string_view whole = id.substr(0, sign + leading);
  if (leading <= 3 && id[sign] != '0') {
    std::string digits(whole);
    IdScanner groups = scanner;
    for (IdScanner next = groups; next.take(", ") && next.take_digits() == 3; groups = next) {
      digits += groups.rest.substr(1, 3);
    }
    const size_t zeros = groups.zero_fraction();
    if (digits.size() > whole.size() && (groups.rest.empty() || zeros == 1 || zeros == 2)) {
      return storage = std::move(digits);
    }
  }
  return scanner.zero_fraction() ? whole : id;
}

bool spells_word(std::string_view id, std::string_view lower_case) {
  return std::equal(id.begin(), id.end(), lower_case.begin(), lower_case.end(),
                    [](char a, char b) { return (a >= 'A' && a <= 'Z' ? a - 'A' + 'a' : a) == b; });
}

template <typename View>
View without_spaces(View text, std::u32string_view spaces) {
  const auto is_space = [&](char32_t character) { return spaces.find(character) != spaces.npos; };
  while (!text.empty() && is_space(text.front())) text.remove_prefix(1);
  while (!text.empty() && is_space(text.back())) text.remove_suffix(1);
  return text;
}

}  // namespace

LogIds::LogIds(const nlohmann::json& rules)
    : respells_(rules.at("respells")),
      missing_words_(rules.at("missing_words")),
      cell_errors_(rules.at("cell_errors")),
      spaces_(from_utf8(rules.at("spaces").get<std::string>()).value()),
      normaliser_(rules.at("unicode")) {}

std::string_view LogIds::trimmed_and_composed(std::string_view id, std::string& storage) const {
  if (std::all_of(id.begin(), id.end(), [](uint8_t byte) { return byte < 0x80; })) {
    return without_spaces(id, spaces_);
  }
  const std::optional<std::u32string> characters = from_utf8(id);
  if (!characters) fail("expected UTF-8 text");
  std::u32string text(without_spaces<std::u32string_view>(*characters, spaces_));
  if (respells_) {
    text = normaliser_.nfc(text);
    const auto is_no_break_space = [](char32_t each) { return each == 0xA0 || each == 0x202F; };
    std::replace_if(text.begin(), text.end(), is_no_break_space, U' ');
  }
  return storage = to_utf8(text);
}

std::string_view LogIds::respelled(std::string_view id, std::string& storage) const {
  for (const std::string& word : missing_words_) {
    if (spells_word(id, word)) return {};
  }
  for (const std::string_view word : {"true", "false"}) {
    if (spells_word(id, word)) return word;
  }
  return in_plain_digits(id, storage);
}

uint64_t LogIds::key(std::string_view id, uint64_t seed) const {
  std::string storage;
  id = trimmed_and_composed(id, storage);
  if (is_rounded_id(id))
    fail("found '", id.substr(0, 60), "', expected an id, not a rounded number");
  if (std::find(cell_errors_.begin(), cell_errors_.end(), id) != cell_errors_.end()) {
    fail("found '", id, "', expected an id; this is a spreadsheet's error value");
  }
  for (const uint8_t byte : respells_ ? respelled(id, storage) : id)
    seed = (seed ^ byte) * kFnvPrime;
  return seed;
}

}  // namespace hotrow::executor
