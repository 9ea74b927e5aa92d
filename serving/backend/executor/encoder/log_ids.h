// The keys of a click log's ids, which must equal those of features/readers/ids.py. docs/logs.md
// defines them.
#pragma once

#include <vector>

#include "backend/executor/encoder/unicode.h"

namespace hotrow::executor {

class LogIds {
 public:
  explicit LogIds(const nlohmann::json& rules);

  // `seed` is the hash's state after the column's name, and so the key of a missing id. Fails for
  // an id that a spreadsheet has damaged, or that is not UTF-8.
  uint64_t key(std::string_view id, uint64_t seed) const;

 private:
  // Each of these may return a view of `storage`.
  std::string_view trimmed_and_composed(std::string_view id, std::string& storage) const;
  std::string_view respelled(std::string_view id, std::string& storage) const;

  const bool respells_;
  const std::vector<std::string> missing_words_, cell_errors_;
  const std::u32string spaces_;
  const Normaliser normaliser_;
};

}  // namespace hotrow::executor
