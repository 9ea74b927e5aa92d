#include "core/table/cache_budget.h"

#include <algorithm>
#include <cmath>
#include <filesystem>

#include "core/table/cache_plan.h"

namespace hotrow {
namespace {

constexpr int kBisections = 64;

// What a cached row costs depends on the table's keys, and on whether the GPU has room for its
// index. A model's shares must not depend on when they are computed, so they fit in each case.
struct Case {
  bool keys_count_up;
  uint64_t free_bytes;
};
constexpr Case kCases[] = {{false, UINT64_MAX}, {false, 0}, {true, UINT64_MAX}};

// A table that draws on the model's budget.
struct Claim {
  TableConfig config;
  uint64_t rows;
  double reads_per_byte;

  double share_at(double level) const { return std::min(1.0, level * reads_per_byte); }
};

uint64_t rows_in_files(const TableConfig& table) {
  std::error_code error;
  const uint64_t bytes = std::filesystem::file_size(table.folder + "/key", error);
  return error ? 0 : bytes / sizeof(int64_t);
}

// Returns infinity if a cache would have more slots than a table can number.
template <typename ShareOf>
double total_bytes(std::vector<Claim>& claims, Case when, ShareOf share_of) {
  double total = 0;
  for (Claim& claim : claims) {
    claim.config.cache.fraction = share_of(claim);
    try {
      const TableShape shape = shape_table(claim.config, claim.rows, when.keys_count_up);
      total += plan_cache(claim.config, shape, when.free_bytes).total_bytes();
    } catch (const Error&) {
      return INFINITY;
    }
  }
  return total;
}

}  // namespace

double cached_share(const TableConfig& table, std::vector<uint64_t> model_rows) {
  const double even_share = table.cache.fraction;
  if (!table.model_tables || even_share == 0 || even_share == 1) return even_share;
  std::vector<Claim> claims;
  for (TableConfig config : *table.model_tables) {
    const uint64_t rows =
        model_rows.empty() ? rows_in_files(config) : model_rows.at(config.table_id);
    if (config.cache.budget_bytes || config.is_tiered() || rows == 0) continue;
    // Processes and partitions divide a table's part afterwards.
    config.cache.processes = 1;
    config.cache.placement = Placement::kReplicated;
    const double bytes = static_cast<double>(rows) * config.format.bytes();
    claims.push_back({config, rows, config.cache.reads_per_sample / bytes});
  }
  const auto own = std::find_if(claims.begin(), claims.end(), [&](const Claim& claim) {
    return claim.config.table_id == table.table_id;
  });
  if (own == claims.end() || claims.size() == 1) return even_share;

  std::vector<double> budgets;
  for (const Case when : kCases) {
    budgets.push_back(total_bytes(claims, when, [&](const Claim&) { return even_share; }));
  }
  double fitting = 0, too_high = 0;
  for (const Claim& claim : claims) too_high = std::max(too_high, 1 / claim.reads_per_byte);
  for (int step = 0; step < kBisections; ++step) {
    const double level = (fitting + too_high) / 2;
    const auto at_level = [&](const Claim& claim) { return claim.share_at(level); };
    bool fits = true;
    for (size_t i = 0; fits && i < budgets.size(); ++i) {
      fits = total_bytes(claims, kCases[i], at_level) <= budgets[i];
    }
    (fits ? fitting : too_high) = level;
  }
  return own->share_at(fitting);
}

}  // namespace hotrow
