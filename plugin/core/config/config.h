// The part of an HPS configuration that a lookup needs. hps_config/config.py reads the same files,
// and tests/hps_config/test_config.py holds the two readers to the same answers.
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
  double fraction;                       // Of the rows. Ignored when there is a byte budget.
  std::optional<uint64_t> budget_bytes;  // For each GPU: rows, index and bookkeeping.
  IndexPlacement index;
  bool adaptive;
  bool start_warm;
  uint64_t processes;  // That divide each GPU's budget.
  Placement placement;
  double replicated_share;   // Of a partitioned cache's rows.
  std::vector<int> devices;  // One for each place. A GPU may hold several places.
};

struct RefreshSettings {
  double delay_seconds, interval_seconds;
  double share_per_step;  // Of the rows in host memory. Zero here or in the interval is "never".
};

// How host memory caches a table that lives in Redis or RocksDB.
struct TierSettings {
  std::optional<uint64_t> budget_bytes;
  std::optional<uint64_t> row_limit;  // From a volatile_db that is a hash map.
  OverflowPolicy policy = OverflowPolicy::kRandom;
  double kept_share = 0.8;  // After an overflow.
  double initial_share = 1;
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
  std::string path;  // Of the JSON.
  std::string model;
  std::string name;
  int table_id;
  std::string url;  // If there is one, `folder` is where the files are downloaded to.
  std::string folder;
  RowFormat format;
  float default_value;
  bool keys_are_32_bit;
  std::string served_as;  // Names the model in a server, whose versions share equal tables.
  bool frozen;  // A loaded table of the same model and name is used, whatever the files hold.
  std::optional<uint64_t> spare_rows;
  CacheSettings cache;
  TierSettings tier;
  std::shared_ptr<const StoreSettings> store;

  // Whether the rows live in Redis or RocksDB. If so, lookups wait for their stream, may fail, and
  // cannot be captured in a CUDA graph. As in HPS, only dynamic caches use the databases.
  bool is_tiered() const { return store && store->has_database && cache.adaptive; }
  bool needs_store() const { return is_tiered() || (store && store->has_update_source); }
};

// Every table of every model, in the file's order.
HOTROW_API std::vector<TableConfig> read_config(const std::string& path);
HOTROW_API TableConfig find_table(const std::string& path, const std::string& model, int table_id);

// The configuration of the bundle with this id, looked for in the folders that HOTROW_BUNDLES lists
// and in their immediate subfolders. Otherwise `ps_config_file`, as HPS would take it.
std::string locate_config(const std::string& bundle_id, const std::string& ps_config_file);

}  // namespace hotrow
