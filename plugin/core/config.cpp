#include "core/config.h"

#include <cfloat>
#include <cstdlib>
#include <filesystem>
#include <nlohmann/json.hpp>
#include <set>

#include "core/file.h"

namespace hotrow {
namespace {

namespace fs = std::filesystem;
using Json = nlohmann::json;

constexpr int64_t kManifestVersion = 1;

Json read_json(const std::string& path) {
  try {
    return Json::parse(InputFile(path).read_all());
  } catch (const Json::exception& error) {
    fail(path, ": not valid JSON: ", error.what());
  }
}

// A JSON value that knows where it came from, for error messages.
class Field {
 public:
  Field(const Json& value, std::string place) : value_(value), place_(std::move(place)) {}

  [[noreturn]] void reject(const std::string& expected) const {
    fail(place_, ": found ", value_.is_structured() ? describe_size() : value_.dump(),
         ", expected ", expected);
  }

  std::optional<Field> optional(const char* key) const {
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
  std::string describe_size() const {
    return value_.is_array() ? concat("a list of ", value_.size()) : "an object";
  }

  const Json& value_;
  std::string place_;
};

enum class CacheType { kDynamic, kStatic, kUvm, kStochastic };
constexpr const char* kCacheTypeNames[] = {"dynamic", "static", "uvm", "stochastic"};

CacheSettings read_cache_settings(const Field& model) {
  CacheSettings cache{0.2, std::nullopt, IndexPlacement::kAuto, true, model.flag("init_ec", true)};
  if (const auto field = model.optional("gpucacheper")) cache.fraction = field->number(0, 1);
  if (const auto field = model.optional("index_placement")) {
    cache.index = field->choice<IndexPlacement>(kIndexPlacementNames);
  }
  CacheType type = CacheType::kDynamic;
  if (const auto field = model.optional("embedding_cache_type")) {
    type = field->choice<CacheType>(kCacheTypeNames);
  }
  if (model.flag("use_static_table", false)) type = CacheType::kStatic;
  const bool rows_stay_on_host = model.flag("enable_pagelock", false);
  if (type == CacheType::kStatic) cache.fraction = rows_stay_on_host ? 0 : 1;
  if (type == CacheType::kStatic || type == CacheType::kUvm) {
    cache.adaptive = false;
    cache.start_warm = true;  // Nothing else would ever fill it.
  }
  return cache;
}

std::string resolve_folder(const fs::path& config, const fs::path& folder) {
  const fs::path beside = fs::absolute(config).parent_path() / folder;
  std::error_code ignored;
  return !fs::exists(beside, ignored) && fs::exists(folder, ignored) ? fs::absolute(folder)
                                                                     : beside;
}

void read_model(const std::string& path, const Field& model, bool keys_are_32_bit,
                std::vector<TableConfig>& tables) {
  const auto folders = model.required("sparse_files").items(1);
  const size_t count = folders.size();
  const auto per_table = [&](const char* key) {
    const auto field = model.optional(key);
    return field ? field->items(count, count) : std::vector<Field>();
  };
  const auto widths = model.required("embedding_vecsize_per_table").items(count, count);
  const auto defaults = model.required("default_value_for_each_table").items(0, count);
  const auto names = per_table("embedding_table_names");
  const auto storages = per_table("embedding_storage_per_table");
  const auto budgets = per_table("gpucache_bytes_per_table");
  for (const Field& keys :
       model.required("maxnum_catfeature_query_per_table_per_sample").items(count, count)) {
    keys.integer(1);
  }
  for (const Field& device : model.required("deployed_device_list").items(1)) device.integer(0);

  for (size_t i = 0; i < count; ++i) {
    TableConfig table;
    table.model = model.required("model").name();
    table.name = names.empty() ? concat("sparse_embedding", i) : names[i].name();
    table.folder = resolve_folder(path, folders[i].text());
    table.format.width = widths[i].integer(1, kMaxWidth);
    table.format.storage =
        storages.empty() ? Storage::kFp32 : storages[i].choice<Storage>(kStorageNames);
    table.default_value = i < defaults.size() ? defaults[i].number(-FLT_MAX, FLT_MAX) : 0;
    table.keys_are_32_bit = keys_are_32_bit;
    table.cache = read_cache_settings(model);
    if (!budgets.empty()) table.cache.budget_bytes = budgets[i].integer(1);
    if (!model.flag("gpucache", true)) {
      table.cache.fraction = 0;
      table.cache.budget_bytes.reset();
    }
    tables.push_back(std::move(table));
  }
}

bool is_bundle(const fs::path& folder, const std::string& id) {
  try {
    const Json manifest = read_json(folder / "manifest.json");
    const Field root(manifest, "manifest.json:");
    return root.required("format_version").integer(1) <= kManifestVersion &&
           root.required("id").text() == id;
  } catch (const Error&) {
    return false;  // Some other folder; its state must not block this load.
  }
}

}  // namespace

std::vector<TableConfig> read_config(const std::string& path) {
  const Json json = read_json(path);
  const Field root(json, path + ":");
  const bool keys_are_32_bit = !root.required("supportlonglong").boolean();
  std::vector<TableConfig> tables;
  std::set<std::string> seen;
  for (const Field& model : root.required("models").items(1)) {
    const Field name = model.required("model");
    if (!seen.insert(name.name()).second) name.reject("a name that no other model has");
    read_model(path, model, keys_are_32_bit, tables);
  }
  return tables;
}

TableConfig find_table(const std::string& path, const std::string& model, int table_id) {
  int count = 0;
  std::string models, previous;
  for (TableConfig& table : read_config(path)) {
    if (table.model == model && count++ == table_id) return table;
    if (table.model != previous) models += (models.empty() ? "" : ", ") + table.model;
    previous = table.model;
  }
  if (count == 0) fail(path, ": found no model named '", model, "', expected one of ", models);
  fail(path, ": found table_id ", table_id, " for model '", model, "', expected 0 to ", count - 1);
}

std::string locate_config(const std::string& bundle_id, const std::string& ps_config_file) {
  if (bundle_id.empty()) return ps_config_file;
  const char* variable = std::getenv("HOTROW_BUNDLES");
  const std::string search_path = variable ? variable : "";
  std::istringstream folders(search_path);
  std::error_code ignored;
  for (std::string folder; std::getline(folders, folder, ':');) {
    if (is_bundle(folder, bundle_id)) return fs::path(folder) / "hps.json";
    for (const auto& child : fs::directory_iterator(folder, ignored)) {
      if (is_bundle(child, bundle_id)) return child.path() / "hps.json";
    }
  }
  // A bundle's own "hps.json" is relative, and another bundle's could lie in the working folder.
  const fs::path literal(ps_config_file);
  if (literal.is_absolute() || is_bundle(fs::absolute(literal).parent_path(), bundle_id)) {
    return ps_config_file;
  }
  fail("found no bundle with id ", bundle_id, " in HOTROW_BUNDLES='", search_path,
       "'. Add the bundle's folder to that variable");
}

}  // namespace hotrow
