#include "core/config/config.h"

#include <algorithm>
#include <cfloat>
#include <cstdlib>
#include <filesystem>
#include <set>

#include "core/base/json_field.h"
#include "core/config/store_config.h"

namespace hotrow {
namespace {

namespace fs = std::filesystem;

constexpr double kMaxSeconds = 1e9;
constexpr size_t kLongestPath = 4000;

enum class CacheType { kDynamic, kStatic, kUvm, kStochastic };
constexpr const char* kCacheTypeNames[] = {"dynamic", "static", "uvm", "stochastic"};

CacheType read_cache_type(const Field& model) {
  const auto named = model.choice_or("embedding_cache_type", CacheType::kDynamic, kCacheTypeNames);
  return model.flag("use_static_table", false) ? CacheType::kStatic : named;
}

CacheSettings read_cache_settings(const Field& model) {
  CacheSettings cache;
  cache.fraction = model.number_or("gpucacheper", 0.2, 0, 1);
  cache.index = model.choice_or("index_placement", IndexPlacement::kAuto, kIndexPlacementNames);
  cache.adaptive = true;
  cache.start_warm = model.flag("init_ec", true);
  cache.processes = model.integer_or("processes_per_gpu", 1, 1);
  cache.placement = model.choice_or("placement", Placement::kReplicated, kPlacementNames);
  cache.replicated_share = model.number_or("replicated_share", 0.5, 0, 1);
  for (const Field& device : model.required("deployed_device_list").items(1)) {
    cache.devices.push_back(device.integer(0, INT32_MAX));
  }
  const CacheType type = read_cache_type(model);
  const bool rows_stay_on_host = model.flag("enable_pagelock", false);
  if (type == CacheType::kStatic) cache.fraction = rows_stay_on_host ? 0 : 1;
  if (type == CacheType::kStatic || type == CacheType::kUvm) {
    cache.adaptive = false;
    cache.start_warm = true;  // Nothing else would ever fill it.
  }
  return cache;
}

// HPS quantises only static tables.
Storage default_storage(const Field& model) {
  const bool is_static = read_cache_type(model) == CacheType::kStatic;
  return model.flag("fp8_quant", false) && is_static ? Storage::kInt8 : Storage::kFp32;
}

RefreshSettings read_refresh_settings(const Field& model) {
  return {model.number_or("refresh_delay", 0, 0, kMaxSeconds),
          model.number_or("refresh_interval", 0, 0, kMaxSeconds),
          model.number_or("cache_refresh_percentage_per_iteration", 0, 0, 1)};
}

fs::path downloads_folder() {
  const auto variable = [](const char* name) {
    const char* value = std::getenv(name);
    return fs::path(value ? value : "");
  };
  const fs::path chosen = variable("HOTROW_DOWNLOADS");
  return fs::absolute(chosen.empty() ? variable("HOME") / ".cache/hotrow/tables" : chosen);
}

// Zero unless the text is a URL. std::regex would recurse for each character, on a caller's stack.
size_t scheme_length(const std::string& text) {
  const size_t end = text.find_first_not_of("abcdefghijklmnopqrstuvwxyz0123456789+");
  return text[0] >= 'a' && end != std::string::npos && text.compare(end, 3, "://") == 0 ? end : 0;
}

void locate_files(const fs::path& config, const Field& entry, TableConfig& table) {
  std::string text = entry.text();
  // The downloads' folder is named for the URL, and both are printed.
  if (const size_t slashes = text.find("://"); slashes != text.npos) {
    if (text.find('@', text.find(':', slashes + 3)) != text.npos ||
        text.find('=', text.find('?', slashes + 3)) != text.npos) {
      entry.reject_unquoted("a URL with a password or a query", "neither");
    }
  }
  if (text.size() > kLongestPath || text.find('\0') != std::string::npos) {
    entry.reject(concat("a path of at most ", kLongestPath, " bytes, with no NUL"));
  }
  if (const size_t scheme = scheme_length(text)) {
    if (("/" + text + "/").find("/../") != std::string::npos) entry.reject("a URL without '..'");
    table.url = text;
    const size_t rest = std::min(text.find_first_not_of('/', scheme + 1), text.size());
    table.folder = downloads_folder() / text.substr(0, scheme) / text.substr(rest);
    return;
  }
  if (text[0] != '/') std::replace(text.begin(), text.end(), '\\', '/');
  const fs::path beside = fs::absolute(config).parent_path() / text;
  std::error_code ignored;
  table.folder =
      !fs::exists(beside, ignored) && fs::exists(text, ignored) ? fs::absolute(text) : beside;
}

// `shared` holds what the file's top level says of every table.
void read_model(const std::string& path, const Field& model, const TableConfig& shared,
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
  const auto spares = per_table("spare_rows_per_table");
  const auto host_budgets = per_table("host_cache_bytes_per_table");
  for (const Field& keys :
       model.required("maxnum_catfeature_query_per_table_per_sample").items(count, count)) {
    keys.integer(1);
  }
  const Storage storage = default_storage(model);

  for (size_t i = 0; i < count; ++i) {
    TableConfig table = shared;
    table.model = model.required("model").name();
    table.name = names.empty() ? concat("sparse_embedding", i) : names[i].name();
    table.table_id = i;
    locate_files(path, folders[i], table);
    table.format.width = widths[i].integer(1, kMaxWidth);
    table.format.storage = storages.empty() ? storage : storages[i].choice<Storage>(kStorageNames);
    table.default_value = i < defaults.size() ? defaults[i].number(-FLT_MAX, FLT_MAX) : 0;
    if (const auto name = model.optional("served_as")) table.served_as = name->text();
    table.frozen = model.flag("freeze_sparse", false);
    if (!spares.empty()) table.spare_rows = spares[i].integer(1, kMaxRows);
    table.cache = read_cache_settings(model);
    if (!budgets.empty()) table.cache.budget_bytes = budgets[i].integer(1);
    if (!model.flag("gpucache", true)) {
      table.cache.fraction = 0;
      table.cache.budget_bytes.reset();
    }
    table.tier.refresh = read_refresh_settings(model);
    if (!host_budgets.empty()) table.tier.budget_bytes = host_budgets[i].integer(1);
    tables.push_back(std::move(table));
  }
}

}  // namespace

std::vector<TableConfig> read_config(const std::string& path) {
  const Json json = read_json(path);
  const Field root(json, path + ":");
  const auto store = std::make_shared<StoreSettings>();
  TableConfig shared{};
  shared.path = fs::absolute(path);
  shared.keys_are_32_bit = !root.required("supportlonglong").boolean();
  shared.store = store;
  read_stores(root, *store, shared.tier);

  std::vector<TableConfig> tables;
  std::set<std::string> seen;
  for (const Field& model : root.required("models").items(1)) {
    const Field name = model.required("model");
    if (!seen.insert(name.name()).second) name.reject("a name that no other model has");
    read_model(path, model, shared, tables);
  }
  for (const TableConfig& table : tables) {
    store->description += concat(' ', table.model, '.', table.name, ' ', table.format.width, ' ',
                                 table.keys_are_32_bit, table.is_tiered());
    store->folders.push_back(table.folder);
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

}  // namespace hotrow
