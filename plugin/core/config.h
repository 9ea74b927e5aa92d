// The part of an HPS configuration that a lookup needs. hps_config/config.py reads the same files,
// and tests/hps_config/test_config.py holds the two readers to the same answers.
#pragma once

#include <cstdint>
#include <optional>
#include <string>
#include <vector>

#include "core/row_format.h"

namespace hotrow {

enum class IndexPlacement : uint8_t { kAuto, kGpu, kHost };
constexpr const char* kIndexPlacementNames[] = {"auto", "gpu", "host"};

struct CacheSettings {
  double fraction;                       // Of the rows. Ignored when there is a byte budget.
  std::optional<uint64_t> budget_bytes;  // For each GPU: rows, index and bookkeeping.
  IndexPlacement index;
  bool adaptive;
  bool start_warm;
};

struct TableConfig {
  std::string model;
  std::string name;
  std::string folder;
  RowFormat format;
  float default_value;
  bool keys_are_32_bit;
  CacheSettings cache;
};

// Every table of every model, in the file's order.
HOTROW_API std::vector<TableConfig> read_config(const std::string& path);
HOTROW_API TableConfig find_table(const std::string& path, const std::string& model, int table_id);

// The configuration of the bundle with this id, looked for in the folders that HOTROW_BUNDLES lists
// and in their immediate subfolders. Otherwise `ps_config_file`, as HPS would take it.
std::string locate_config(const std::string& bundle_id, const std::string& ps_config_file);

}  // namespace hotrow
