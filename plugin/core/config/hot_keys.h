// A table folder's optional `hot_keys` file: "HOTKEYS", a version byte, then int64 keys, hottest
// first. It only decides which rows a cache starts with.
#pragma once

#include <cstdint>
#include <optional>
#include <string>
#include <vector>

#include "core/base/error.h"

namespace hotrow {

// Returns nothing if the folder has no such file.
HOTROW_API std::optional<std::vector<int64_t>> read_hot_keys(const std::string& table_folder);
// Logs a warning for a damaged file, because a hint must not keep a server from starting.
std::vector<int64_t> hot_keys_or_none(const std::string& table_folder);
HOTROW_API void write_hot_keys(const std::string& table_folder, const std::vector<int64_t>& keys);
// Returns a text that changes when the file does.
std::string hot_keys_identity(const std::string& table_folder);
// Whether HOTROW_SAVE_HOT_KEYS tells caches to keep the file up to date.
bool saves_hot_keys();

// Saves a running cache's lists. Once another folder has taken its folder's path, as when a bundle
// is replaced, it saves nothing: the keys describe the old table.
class HOTROW_API HotKeysSaver {
 public:
  explicit HotKeysSaver(std::string table_folder);
  ~HotKeysSaver();
  HotKeysSaver(const HotKeysSaver&) = delete;
  HotKeysSaver& operator=(const HotKeysSaver&) = delete;

  void save(const std::vector<int64_t>& keys) const;

 private:
  const std::string folder_;
  const int descriptor_;
};

}  // namespace hotrow
