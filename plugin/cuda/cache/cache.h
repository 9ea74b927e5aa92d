#pragma once

#include <memory>
#include <vector>

#include "core/lookup/host_table.h"
#include "core/lookup/ranking.h"
#include "core/table/cache_plan.h"
#include "cuda/base/device.h"
#include "cuda/kernels/cache_view.h"

namespace hotrow {

class Admission;
class TieredLookup;
class PinnedTable;
class WarmRows;
struct AdmissionView;

// Once the lookups have finished, hits + misses + absent is the number of keys looked up, and
// admissions - evictions is the number of rows cached.
struct CacheCounters {
  uint64_t hits, misses, absent, admissions, evictions;
};

// The cache of one table on one GPU. Its contents affect how long a lookup takes, but never its
// result. Every method may be called from any thread, while lookups are running.
class HOTROW_API Cache {
 public:
  // The cache is shared with this process's other users of the same table, GPU and settings. If
  // deployed_device_list names a GPU more than once, `partition` tells that GPU's caches apart.
  static std::shared_ptr<Cache> open(const TableConfig& config, std::shared_ptr<HostTable> table,
                                     int device, int partition = 0);
  ~Cache();

  int device() const { return device_; }
  // The configuration with which the cache was first opened.
  const TableConfig& config() const { return config_; }
  const HostTable& table() const { return *table_; }
  bool is_tiered() const { return tiered_lookup_ != nullptr; }
  TieredLookup& tiered_lookup() const { return *tiered_lookup_; }
  const CacheView& view() const { return view_; }
  const CachePlan& plan() const { return plan_; }

  // Caches these keys' rows, earliest first, as far as they fit, and waits until that is done.
  void prefetch(const int64_t* keys, uint64_t count);
  // A lookup that is launched from now on sees this version of the update log, or a later one.
  uint64_t version() const;
  CacheCounters counters();
  // The cached keys, hottest first.
  std::vector<int64_t> hot_keys();

 private:
  Cache(const TableConfig& config, std::shared_ptr<HostTable> table, int device);
  AdmissionView lay_out();
  void fill(const std::vector<RankedRow>& rows);

  const TableConfig config_;
  const int device_;
  const std::shared_ptr<HostTable> table_;
  const CachePlan plan_;
  // The order matters for destruction: admission stops, cudaFree waits for the GPU, and only then
  // are the host rows unpinned.
  std::unique_ptr<PinnedTable> pinned_;
  std::unique_ptr<WarmRows> warm_;
  const DeviceBuffer memory_;
  CacheView view_;
  std::unique_ptr<TieredLookup> tiered_lookup_;
  std::unique_ptr<Admission> admission_;
};

}  // namespace hotrow
