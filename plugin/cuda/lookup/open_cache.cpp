// The parts of Cache that depend on the lookup kernels: opening one, and reading its counters.
#include <algorithm>
#include <limits>

#include "core/base/file.h"
#include "core/base/log.h"
#include "core/base/shared_pool.h"
#include "core/config/hot_keys.h"
#include "core/table/cache_budget.h"
#include "cuda/cache/admission.h"
#include "cuda/cache/pinned_table.h"
#include "cuda/lookup/lookup.h"
#include "cuda/lookup/tiered_lookup.h"

namespace hotrow {
namespace {

// All the GPUs must follow one plan. The first to open the table allocates every GPU's partition,
// so it decides for all of them, from the fullest one's free memory. The others must not measure
// again, since their share has already been taken.
CachePlan plan_partitions(const TableConfig& config, const HostTable& table) {
  uint64_t room = std::numeric_limits<uint64_t>::max();
  const CachePlan ample = plan_cache(config, table.shape(), room);
  if (ample.warm_rows == 0) return ample;
  const PathLock not_being_created(config.folder + "/key");
  if (WarmRows::exist(config, table, ample)) return ample;
  for (const int peer : config.cache.devices) room = std::min(room, free_gpu_bytes(peer));
  return plan_cache(config, table.shape(), room);
}

CachePlan plan_for_device(TableConfig config, const HostTable& table, int device) {
  const TableShape& shape = table.shape();
  config.cache.fraction = cached_share(config);
  if (config.cache.placement == Placement::kPartitioned) {
    std::string why = why_no_peers(config.cache.devices, device);
    if (why.empty()) {
      const CachePlan plan = plan_partitions(config, table);
      if (plan.warm_rows > 0) return plan;
      if (plan.capacity < shape.table_rows && config.cache.devices.size() > 1) {
        why = shape.is_tiered ? "it is tiered" : "warm rows and a whole index do not both fit";
      }
    }
    if (!why.empty()) {
      log_warning(concat("table '", config.name, "' is replicated rather than partitioned: ", why));
    }
    config.cache.placement = Placement::kReplicated;
  }
  return plan_cache(config, shape, free_gpu_bytes(device));
}

}  // namespace

std::shared_ptr<Cache> Cache::open(const TableConfig& config, std::shared_ptr<HostTable> table,
                                   int device, int partition) {
  static auto& pool = *new SharedPool<Cache>;
  current_device();  // This fails with the reason if there is no GPU at all.
  const BackgroundScope scope(device);
  if (!scope.ok()) {
    int count = 0;
    cudaGetDeviceCount(&count);
    cudaGetLastError();
    fail("found GPU ", device, ", expected a usable one from 0 to ", count - 1);
  }
  const CacheSettings& settings = config.cache;
  std::string key = concat(table.get(), ' ', device, ' ', partition, ' ', std::hexfloat,
                           config.default_value, ' ', settings.fraction, ' ',
                           settings.budget_bytes.value_or(0), ' ', static_cast<int>(settings.index),
                           settings.adaptive, settings.start_warm, ' ', settings.processes);
  if (settings.placement == Placement::kPartitioned) {
    for (const int peer : settings.devices) {
      key += concat(' ', peer, ' ', settings.replicated_share);
    }
    key += concat(' ', settings.warm_rows_choice);
  }
  return pool.get(key, [&] {
    return std::shared_ptr<Cache>(new Cache(config, std::move(table), device),
                                  [device](Cache* cache) {
                                    const BackgroundScope scope(device);
                                    delete cache;
                                  });
  });
}

Cache::Cache(const TableConfig& config, std::shared_ptr<HostTable> table, int device)
    : config_(config),
      device_(device),
      table_(std::move(table)),
      plan_(plan_for_device(config, *table_, device)),
      memory_(
          device, plan_.total_bytes(),
          concat("Lower gpucacheper or gpucache_bytes_per_table for table '", config.name, "'")) {
  pinned_ = std::make_unique<PinnedTable>(table_->segment());
  if (plan_.warm_rows > 0) warm_ = std::make_unique<WarmRows>(config_, *table_, plan_, device);
  const AdmissionView admission = lay_out();
  load_lookup_kernels();
  if (config_.is_tiered()) tiered_lookup_ = std::make_unique<TieredLookup>(*this);
  admission_ = std::make_unique<Admission>(device, admission, *table_, warm_.get());
  if (config_.cache.start_warm) {
    const std::vector<int64_t> hot = hot_keys_or_none(config_.folder);
    fill(rank_rows(*table_, table_->epochs().snapshot(), hot, plan_.managed_slots(), true));
  }
  // A frozen table's rows come from an earlier version, and not from this folder.
  const bool saves = view_.counts_accesses && saves_hot_keys() && !config_.frozen;
  admission_->start(saves ? config_.folder : "");
}

Cache::~Cache() = default;

uint64_t Cache::version() const { return admission_->version(); }

CacheCounters Cache::counters() {
  // The kernels count a key that only a store has as absent, before it is fetched.
  const uint64_t fetched = tiered_lookup_ ? tiered_lookup_->fetched() : 0;
  CacheCounters counters = admission_->counters();
  counters.misses += fetched;
  counters.absent -= fetched;
  return counters;
}

}  // namespace hotrow
