// Turns a validated configuration into the settings of each table. The defaults, ranges and aliases
// of the keys are not here, but in the schema that normalize_config applies.
#include "core/config/config.h"

#include <algorithm>
#include <filesystem>
#include <set>

#include "core/base/file.h"
#include "core/base/json_field.h"
#include "core/config/hot_keys.h"
#include "core/config/narrow_file.h"
#include "core/config/schema.h"
#include "core/config/table_location.h"

namespace hotrow {
namespace {

template <typename Enum, size_t N>
Enum to_enum(const Json& name, const char* const (&names)[N]) {
  return Field(name, "a choice of the schema").choice<Enum>(names);
}

bool is_static(const Json& model) {
  return model.at("use_static_table") == true || model.at("embedding_cache_type") == "static";
}

// Returns this table's item of an optional list.
template <typename Value>
std::optional<Value> per_table(const Json& model, const char* key, size_t table_id) {
  const Json& list = model.at(key);
  if (table_id >= list.size()) return std::nullopt;
  return list[table_id].get<Value>();
}

void check_list_lengths(const Json& model, const Field& field) {
  const size_t tables = model.at("sparse_files").size();
  for (const auto& [key, value] : model.items()) {
    if (value.is_null()) continue;
    if (key == "default_value_for_each_table") {
      field.required(key.c_str()).items(0, tables);
    } else if (key.find("_per_table") != std::string::npos || key == "embedding_table_names") {
      field.required(key.c_str()).items(tables, tables);
    }
  }
}

CacheSettings read_cache_settings(const Json& model, size_t table_id) {
  CacheSettings cache;
  cache.fraction = model.at("gpucacheper");
  const auto reads =
      per_table<uint64_t>(model, "maxnum_catfeature_query_per_table_per_sample", table_id);
  cache.reads_per_sample = std::max<uint64_t>(1, reads.value_or(1));
  cache.budget_bytes = per_table<uint64_t>(model, "gpucache_bytes_per_table", table_id);
  cache.index = to_enum<IndexPlacement>(model.at("index_placement"), kIndexPlacementNames);
  cache.adaptive = !is_static(model) && model.at("embedding_cache_type") != "uvm";
  // A cache that does not follow the traffic would otherwise stay empty.
  cache.start_warm = model.at("init_ec") == true || !cache.adaptive;
  cache.processes = model.at("processes_per_gpu");
  cache.placement = to_enum<Placement>(model.at("placement"), kPlacementNames);
  cache.replicated_share = model.at("replicated_share");
  cache.devices = model.at("deployed_device_list").get<std::vector<int>>();
  if (is_static(model)) cache.fraction = model.at("enable_pagelock") == true ? 0 : 1;
  if (model.at("gpucache") == false) {
    cache.fraction = 0;
    cache.budget_bytes.reset();
  }
  return cache;
}

Storage read_storage(const Json& model, const TableConfig& table) {
  const size_t table_id = table.table_id;
  // A bundle's table of item features holds parts of integers, which no other format keeps exact.
  const std::string folder = model.at("sparse_files").at(table_id);
  if (folder.substr(folder.rfind('/') + 1) == "hotrow_items") return Storage::kFp32;
  if (const auto name = per_table<std::string>(model, "embedding_storage_per_table", table_id)) {
    return to_enum<Storage>(*name, kStorageNames);
  }
  // A download may not have happened yet, and a setting must not depend on that.
  if (table.url.empty()) {
    if (const auto storage = find_narrow_storage(table.folder)) return *storage;
  }
  // HPS quantises only static tables.
  return model.at("fp8_quant") == true && is_static(model) ? Storage::kInt8 : Storage::kFp32;
}

TierSettings read_tier_settings(const Json& volatile_db, const Json& model, size_t table_id) {
  TierSettings tier;
  tier.budget_bytes = per_table<uint64_t>(model, "host_cache_bytes_per_table", table_id);
  const Json& type = volatile_db.at("type");
  if (type != "redis_cluster" && type != "disabled") {
    const __uint128_t rows_per_partition = volatile_db.at("overflow_margin").get<uint64_t>();
    const uint64_t partitions = volatile_db.at("num_partitions");
    tier.row_limit = std::min<__uint128_t>(rows_per_partition * partitions, kMaxRows);
  }
  tier.policy = to_enum<OverflowPolicy>(volatile_db.at("overflow_policy"), kOverflowPolicyNames);
  tier.kept_share = volatile_db.at("overflow_resolution_target");
  tier.initial_share = volatile_db.at("initial_cache_rate");
  tier.refresh.delay_seconds = model.at("refresh_delay");
  tier.refresh.interval_seconds = model.at("refresh_interval");
  tier.refresh.share_per_step = model.at("cache_refresh_percentage_per_iteration");
  return tier;
}

StoreSettings read_store_settings(const Json& root) {
  StoreSettings store;
  store.has_database = root.at("volatile_db").at("type") == "redis_cluster" ||
                       root.at("persistent_db").at("type") == "rocks_db";
  store.has_update_source = root.at("update_source").at("type") != "null";
  store.timeout_ms = root.at("store_timeout_ms");
  // A copy of the file refers to the password instead of holding it, but needs the same store.
  Json volatile_db = root.at("volatile_db");
  volatile_db.erase("password");
  volatile_db.erase("password_from");
  store.description =
      volatile_db.dump() + root.at("persistent_db").dump() + root.at("update_source").dump();
  return store;
}

TableConfig read_table(const Json& root, const Json& model, size_t table_id) {
  TableConfig table{};
  table.model = model.at("model");
  table.name = per_table<std::string>(model, "embedding_table_names", table_id)
                   .value_or(concat("sparse_embedding", table_id));
  table.table_id = table_id;
  table.format.width = model.at("embedding_vecsize_per_table").at(table_id);
  table.default_value =
      per_table<float>(model, "default_value_for_each_table", table_id).value_or(0);
  table.keys_are_32_bit = root.at("supportlonglong") == false;
  if (!model.at("served_as").is_null()) table.served_as = model.at("served_as");
  table.frozen = model.at("freeze_sparse");
  table.spare_rows = per_table<uint64_t>(model, "spare_rows_per_table", table_id);
  table.cache = read_cache_settings(model, table_id);
  table.tier = read_tier_settings(root.at("volatile_db"), model, table_id);
  return table;
}

}  // namespace

std::vector<TableConfig> read_config(const std::string& path) {
  const Json root = normalize_config(read_json(path), path);
  const auto store = std::make_shared<StoreSettings>(read_store_settings(root));
  const std::vector<Field> fields = Field(root, path + ":").required("models").items(1);
  std::vector<TableConfig> tables;
  std::set<std::string> model_names;
  for (size_t position = 0; position < fields.size(); ++position) {
    const Json& model = root.at("models").at(position);
    const Field& field = fields[position];
    if (!model_names.insert(model.at("model").get<std::string>()).second) {
      field.required("model").reject("a name that no other model has");
    }
    check_list_lengths(model, field);
    const std::vector<Field> locations = field.required("sparse_files").items(1);
    for (size_t table_id = 0; table_id < locations.size(); ++table_id) {
      TableConfig& table = tables.emplace_back(read_table(root, model, table_id));
      table.path = std::filesystem::absolute(path);
      table.store = store;
      locate_files(locations[table_id], table);
      table.format.storage = read_storage(model, table);
      if (table.cache.placement == Placement::kPartitioned) {
        // While caches save hot keys, that file changes between one GPU's start and the next one's.
        // A server writes a configuration for each load, which all its GPUs then agree on.
        table.cache.warm_rows_choice =
            saves_hot_keys() ? identity_of(path) : hot_keys_identity(table.folder);
      }
      store->description += concat(' ', table.model, '.', table.name, ' ', table.format.width, ' ',
                                   table.keys_are_32_bit, table.is_tiered());
      store->folders.push_back(table.folder);
    }
    const auto first = tables.end() - locations.size();
    const auto model_tables = std::make_shared<std::vector<TableConfig>>(first, tables.end());
    std::for_each(first, tables.end(), [&](auto& table) { table.model_tables = model_tables; });
  }
  return tables;
}

TableConfig find_table(const std::string& path, const std::string& model, int table_id) {
  int count = 0;
  std::string models;
  for (TableConfig& table : read_config(path)) {
    if (table.model == model) {
      if (table.table_id == table_id) return table;
      ++count;
    }
    if (table.table_id == 0) models += (models.empty() ? "" : ", ") + table.model;
  }
  if (count == 0) fail(path, ": found no model named '", model, "', expected one of ", models);
  fail(path, ": found table_id ", table_id, " for model '", model, "', expected 0 to ", count - 1);
}

}  // namespace hotrow
