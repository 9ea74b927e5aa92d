// The settings that a lookup takes from an HPS configuration. hps_config/ defines the keys.
#pragma once

#include <cstdint>
#include <memory>
#include <optional>
#include <string>
#include <vector>

#include "core/config/row_format.h"

namespace hotrow {

// Row numbers are 32 bits wide, and must cover the spare rows too.
constexpr uint64_t kMaxRows = 4'000'000'000;

enum class IndexPlacement : uint8_t { kAuto, kGpu, kHost };
constexpr const char* kIndexPlacementNames[] = {"auto", "gpu", "host"};
enum class Placement : uint8_t { kReplicated, kPartitioned };
constexpr const char* kPlacementNames[] = {"replicated", "partitioned"};
enum class OverflowPolicy : uint8_t { kRandom, kLeastUsed, kOldest };
constexpr const char* kOverflowPolicyNames[] = {"evict_random", "evict_least_used", "evict_oldest"};

struct CacheSettings {
  double fraction;                       // `gpucacheper`. cached_share gives this table's own.
  uint64_t reads_per_sample;             // The keys that one sample looks up, at least 1.
  std::optional<uint64_t> budget_bytes;  // The memory on each GPU, with the index.
  IndexPlacement index;
  bool adaptive;  // Whether the cached rows follow the traffic.
  bool start_warm;
  uint64_t processes;  // The number of processes that divide each GPU's budget.
  Placement placement;
  double replicated_share;   // The share of a partitioned cache that every GPU holds.
  std::vector<int> devices;  // The GPU of each partition. A GPU may appear repeatedly.
  // Loads of a partitioned table that differ in this each choose their own warm rows.
  std::string warm_rows_choice;
};

// Reading cached rows again from the store. It is off if the interval or the share is zero.
struct RefreshSettings {
  double delay_seconds, interval_seconds;
  double share_per_step;  // The share of the rows in host memory that one step reads.
};

// How host memory caches a table that lives in Redis or RocksDB.
struct TierSettings {
  std::optional<uint64_t> budget_bytes;
  std::optional<uint64_t> row_limit;  // Set if volatile_db is a hash map.
  OverflowPolicy policy;
  double kept_share;     // The share of the rows that an eviction keeps.
  double initial_share;  // The share of the capacity that is filled at the start.
  RefreshSettings refresh;
};

// What the core knows of a configuration's `hotrow store` process.
struct StoreSettings {
  bool has_database = false, has_update_source = false;
  uint64_t timeout_ms;
  // Configurations that agree in these, and in the files in these folders, can share a process.
  std::string description;
  std::vector<std::string> folders;
};

struct TableConfig {
  std::string path;  // The JSON file.
  std::string model;
  std::string name;
  int table_id;
  std::string url;  // If this is set, `folder` is where the files are downloaded to.
  std::string folder;
  RowFormat format;
  float default_value;
  bool keys_are_32_bit;
  std::string served_as;  // The model's name in a server. Its versions share equal tables.
  bool frozen;            // Use a loaded table of the same model and name, whatever the files hold.
  std::optional<uint64_t> spare_rows;
  CacheSettings cache;
  TierSettings tier;
  std::shared_ptr<const StoreSettings> store;
  // All the tables of its model, which share a cache budget. In them this is null.
  std::shared_ptr<const std::vector<TableConfig>> model_tables;

  // Whether the rows live in Redis or RocksDB. If so, lookups wait for their stream, may fail, and
  // cannot be captured in a CUDA graph. As in HPS, only dynamic caches use the databases.
  bool is_tiered() const { return store && store->has_database && cache.adaptive; }
  bool needs_store() const { return is_tiered() || (store && store->has_update_source); }
};

// Returns every table of every model, in the file's order.
HOTROW_API std::vector<TableConfig> read_config(const std::string& path);
HOTROW_API TableConfig find_table(const std::string& path, const std::string& model, int table_id);

// Returns the path of the configuration of the bundle with this id. It searches the folders that
// HOTROW_BUNDLES lists and their immediate subfolders, and then falls back to `ps_config_file`.
HOTROW_API std::string locate_config(const std::string& bundle_id,
                                     const std::string& ps_config_file);

}  // namespace hotrow
