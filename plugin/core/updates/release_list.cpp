#include "core/updates/release_list.h"

#include <chrono>
#include <cstdio>
#include <ctime>
#include <filesystem>

#include "core/base/file.h"
#include "core/base/json_field.h"

namespace hotrow {
namespace {

constexpr int kListFormat = 1;

uint64_t parse_version(const Json& version) {
  if (!version.is_number_unsigned() || version >= uint64_t{1} << 34) fail("found a bad version");
  return version;
}

std::string checked_hex(const std::string& text, size_t digits) {
  if (text.empty()) return text;
  if (text.size() != digits || text.find_first_not_of("0123456789abcdef") != std::string::npos) {
    fail("expected ", digits, " hexadecimal digits");
  }
  return text;
}

ReleasedTable parse_released_table(const Json& json) {
  ReleasedTable table;
  table.version = parse_version(json.at("version"));
  table.lineage = std::stoull("0" + checked_hex(json.at("lineage"), 16), nullptr, 16);
  const std::string header = checked_hex(json.value("header", ""), 96);
  for (size_t at = 0; at < header.size(); at += 2) {
    table.header += static_cast<char>(std::stoi(header.substr(at, 2), nullptr, 16));
  }
  return table;
}

ReleaseList parse_release_list(const Json& json) {
  if (json.at("format_version") != kListFormat) fail("found another format; upgrade hotrow");
  ReleaseList list{json.at("bundle_id"), {}};
  for (const Json& each : json.at("releases")) {
    Release& release = list.releases.emplace_back();
    release.version = parse_version(each.at("version"));
    release.time = parse_time(each.value("time", ""));
    release.weights = checked_hex(each.value("weights", ""), 64);
    const Json tables = each.value("tables", Json::object());
    for (const auto& [name, table] : tables.items()) {
      release.tables[name] = parse_released_table(table);
    }
  }
  if (list.releases.empty()) fail("found no release");
  return list;
}

}  // namespace

const ReleasedTable& Release::table(const std::string& name) const {
  static const auto& untouched = *new ReleasedTable;
  const auto found = tables.find(name);
  return found == tables.end() ? untouched : found->second;
}

uint64_t ReleaseList::release_of(const std::string& table, uint64_t version) const {
  for (auto release = releases.rbegin(); release != releases.rend(); ++release) {
    if (release->table(table).previous_version() < version) return release->version;
  }
  return 0;
}

TablePlace::TablePlace(const std::string& folder) {
  std::error_code ignored;
  const std::filesystem::path real = std::filesystem::weakly_canonical(folder, ignored);
  name = real.filename();
  if (real.parent_path().filename() == "tables") bundle = real.parent_path().parent_path();
}

ReleaseFile::ReleaseFile(const std::string& bundle)
    : path_(bundle.empty() ? "" : bundle + "/releases/releases.json") {}

std::shared_ptr<const ReleaseList> ReleaseFile::read() {
  const std::string identity = identity_of(path_);
  if (identity.empty()) return nullptr;
  if (identity != identity_) {
    const Json json = read_json(path_);
    try {
      list_ = std::make_shared<ReleaseList>(parse_release_list(json));
    } catch (const std::exception& error) {
      fail(path_, ": not a list of releases: ", error.what());
    }
    identity_ = identity;
  }
  return list_;
}

double parse_time(const std::string& text) {
  std::tm parts{};
  double seconds = 0;
  if (std::sscanf(text.c_str(), "%4d-%2d-%2dT%2d:%2d:%6lf", &parts.tm_year, &parts.tm_mon,
                  &parts.tm_mday, &parts.tm_hour, &parts.tm_min, &seconds) != 6) {
    return 0;
  }
  parts.tm_year -= 1900;
  parts.tm_mon -= 1;
  return timegm(&parts) + seconds;
}

double unix_time() {
  return std::chrono::duration<double>(std::chrono::system_clock::now().time_since_epoch()).count();
}

}  // namespace hotrow
