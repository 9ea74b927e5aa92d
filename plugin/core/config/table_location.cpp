#include "core/config/table_location.h"

#include <algorithm>
#include <cstdlib>
#include <filesystem>

namespace hotrow {
namespace {

namespace fs = std::filesystem;

constexpr size_t kMaxPathBytes = 4000;

fs::path path_from_environment(const char* name) {
  const char* value = std::getenv(name);
  return value ? value : "";
}

fs::path downloads_folder() {
  const fs::path chosen = path_from_environment("HOTROW_DOWNLOADS");
  if (!chosen.empty()) return fs::absolute(chosen);
  return fs::absolute(path_from_environment("HOME") / ".cache/hotrow/tables");
}

// Returns zero unless the text is a URL.
size_t scheme_length(const std::string& text) {
  const size_t end = text.find_first_not_of("abcdefghijklmnopqrstuvwxyz0123456789+");
  const bool starts_with_letter = text[0] >= 'a';
  if (!starts_with_letter || end == std::string::npos) return 0;
  return text.compare(end, 3, "://") == 0 ? end : 0;
}

bool has_credentials(const std::string& text) {
  const size_t separator = text.find("://");
  if (separator == std::string::npos) return false;
  const bool has_password = text.find('@', text.find(':', separator + 3)) != std::string::npos;
  const bool has_query = text.find('=', text.find('?', separator + 3)) != std::string::npos;
  return has_password || has_query;
}

}  // namespace

void locate_files(const Field& entry, TableConfig& table) {
  std::string text = entry.text();
  // A URL names its download folder and appears in messages, so it must hold no credentials.
  if (has_credentials(text)) entry.reject_unquoted("a URL with a password or a query", "neither");
  if (text.size() > kMaxPathBytes || text.find('\0') != std::string::npos) {
    entry.reject(concat("a path of at most ", kMaxPathBytes, " bytes, with no NUL"));
  }
  if (const size_t scheme = scheme_length(text)) {
    if (("/" + text + "/").find("/../") != std::string::npos) entry.reject("a URL without '..'");
    table.url = text;
    const size_t rest = std::min(text.find_first_not_of('/', scheme + 1), text.size());
    table.folder = downloads_folder() / text.substr(0, scheme) / text.substr(rest);
    return;
  }
  // A relative path is looked for beside the configuration, and then in the working folder.
  if (text[0] != '/') std::replace(text.begin(), text.end(), '\\', '/');
  const fs::path beside = fs::path(table.path).parent_path() / text;
  std::error_code ignored;
  const bool is_in_working_folder = !fs::exists(beside, ignored) && fs::exists(text, ignored);
  table.folder = is_in_working_folder ? fs::absolute(text) : beside;
}

}  // namespace hotrow
