// Meters of tables and of their GPU caches. Inside Triton's own process, `publish` puts them on the
// metrics port. In the Python backend, serving/triton/stub/metrics.py reads them and does the same.
#pragma once

#include <array>
#include <memory>

#include "core/base/error.h"
#include "triton/publisher.h"

namespace hotrow {

class Cache;
class HostTable;
struct TableConfig;

namespace triton {

struct CounterSource {
  // Read for as long as this lives.
  std::weak_ptr<void> owner;
  std::string model, table;
  int gpu;
  // Hits, misses, absent keys, admissions and evictions so far.
  std::function<std::array<uint64_t, 5>()> read;
};

// A meter does not keep its table or its cache alive.
HOTROW_API Meter table_meter(const TableConfig& config, const std::shared_ptr<HostTable>& table);
HOTROW_API Meter cache_meter(const TableConfig& config, const std::shared_ptr<Cache>& cache);

// Outside Triton these do nothing. Each table or cache counts once for each model that uses it,
// however many instances and versions publish it.
HOTROW_API void publish(const TableConfig& config, const std::shared_ptr<HostTable>& table);
HOTROW_API void publish(const TableConfig& config, const std::shared_ptr<Cache>& cache);
HOTROW_API void publish(CounterSource source);

}  // namespace triton
}  // namespace hotrow
