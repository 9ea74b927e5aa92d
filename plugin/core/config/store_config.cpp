#include "core/config/store_config.h"

#include <algorithm>
#include <thread>

namespace hotrow {
namespace {

enum class Volatile { kDisabled, kHashMap, kParallelHashMap, kMultiProcessHashMap, kRedis };
constexpr const char* kVolatileNames[] = {"disabled", "hash_map", "parallel_hash_map",
                                          "multi_process_hash_map", "redis_cluster"};
constexpr const char* kPersistentNames[] = {"disabled", "rocks_db"};
constexpr const char* kUpdateSourceNames[] = {"null", "kafka_message_queue"};

Volatile read_volatile_type(const Field& section) {
  std::map<std::string, Volatile> aliases{
      {"disable", Volatile::kDisabled}, {"none", Volatile::kDisabled}, {"redis", Volatile::kRedis}};
  for (const std::string map : {"hashmap", "hash", "map"}) {
    aliases[map] = Volatile::kHashMap;
    aliases["parallel_" + map] = Volatile::kParallelHashMap;
    aliases["multi_process_" + map] = Volatile::kMultiProcessHashMap;
  }
  const auto type = section.optional("type");
  return type ? type->choice(kVolatileNames, aliases) : Volatile::kParallelHashMap;
}

void read_volatile_db(const Field& section, StoreSettings& store, TierSettings& tier) {
  const Volatile type = read_volatile_type(section);
  const auto margin = section.optional("overflow_margin");
  const __uint128_t rows_per_partition = margin ? margin->unsigned_integer() : UINT64_MAX;
  const uint64_t partitions =
      section.integer_or("num_partitions", std::min(16u, std::thread::hardware_concurrency()), 1);
  if (const auto policy = section.optional("overflow_policy")) {
    tier.policy = policy->choice<OverflowPolicy>(kOverflowPolicyNames,
                                                 {{"random", OverflowPolicy::kRandom},
                                                  {"least_used", OverflowPolicy::kLeastUsed},
                                                  {"oldest", OverflowPolicy::kOldest}});
  }
  tier.kept_share = section.number_or("overflow_resolution_target", tier.kept_share, 0, 1);
  tier.initial_share = section.number_or("initial_cache_rate", tier.initial_share, 0, 1);
  store.has_database = type == Volatile::kRedis;
  if (type != Volatile::kRedis && type != Volatile::kDisabled) {
    tier.row_limit = std::min<__uint128_t>(rows_per_partition * partitions, kMaxRows);
  }
}

}  // namespace

void read_stores(const Field& root, StoreSettings& store, TierSettings& tier) {
  const Json empty = Json::object();
  const auto section = [&](const char* key) {
    const Field field = root.optional(key).value_or(Field(empty, key));
    store.description += field.dump();
    return field;
  };
  read_volatile_db(section("volatile_db"), store, tier);
  if (const auto type = section("persistent_db").optional("type")) {
    store.has_database |= type->choice<bool>(
        kPersistentNames,
        {{"disable", false}, {"none", false}, {"rocksdb", true}, {"rocks", true}});
  }
  if (const auto type = section("update_source").optional("type")) {
    store.has_update_source = type->choice<bool>(
        kUpdateSourceNames, {{"none", false}, {"kafka", true}, {"kafka_mq", true}});
  }
  const auto timeout = root.optional("store_timeout_ms");
  store.timeout_ms = timeout ? timeout->integer(1, INT32_MAX) : 5000;
}

}  // namespace hotrow
