#include "core/config/hot_keys.h"

#include <fcntl.h>
#include <unistd.h>

#include <cstdlib>

#include "core/base/file.h"
#include "core/base/log.h"

namespace hotrow {
namespace {

constexpr std::string_view kHeader = "HOTKEYS\x01";
constexpr const char* kFileName = "/hot_keys";

}  // namespace

std::optional<std::vector<int64_t>> read_hot_keys(const std::string& table_folder) {
  if (identity_of(table_folder + kFileName).empty()) return std::nullopt;
  const InputFile file(table_folder + kFileName);
  std::string header(std::min<uint64_t>(file.size(), kHeader.size()), '\0');
  file.read(0, header.size(), header.data());
  if (header != kHeader || file.size() % sizeof(int64_t) != 0) {
    fail(file.path(), ": expected \"HOTKEYS\", version byte 1, then whole int64 keys. ",
         "The file is only a hint and can be deleted");
  }
  std::vector<int64_t> keys((file.size() - kHeader.size()) / sizeof(int64_t));
  file.read(kHeader.size(), keys.size() * sizeof(int64_t), keys.data());
  return keys;
}

std::vector<int64_t> hot_keys_or_none(const std::string& table_folder) {
  try {
    return read_hot_keys(table_folder).value_or(std::vector<int64_t>());
  } catch (const Error& error) {
    log_warning(error.what());
    return {};
  }
}

void write_hot_keys(const std::string& table_folder, const std::vector<int64_t>& keys) {
  std::string contents(kHeader);
  contents.append(reinterpret_cast<const char*>(keys.data()), keys.size() * sizeof(int64_t));
  // A new list holds the table's keys, so it must be no more public than they are.
  const std::string path = table_folder + kFileName;
  replace_file(path, contents, identity_of(path).empty() ? table_folder + "/key" : path);
}

std::string hot_keys_identity(const std::string& table_folder) {
  return identity_of(table_folder + kFileName);
}

bool saves_hot_keys() {
  const char* variable = std::getenv("HOTROW_SAVE_HOT_KEYS");
  return variable && variable == std::string("1");
}

HotKeysSaver::HotKeysSaver(std::string table_folder)
    : folder_(std::move(table_folder)), descriptor_(open(folder_.c_str(), O_PATH | O_CLOEXEC)) {}

HotKeysSaver::~HotKeysSaver() {
  if (descriptor_ >= 0) close(descriptor_);
}

void HotKeysSaver::save(const std::vector<int64_t>& keys) const {
  if (is_open_at_path(descriptor_, folder_)) write_hot_keys(folder_, keys);
}

}  // namespace hotrow
