#include "cuda/cache/cache.h"

#include <cstdlib>

#include "core/base/log.h"
#include "core/base/shared_pool.h"
#include "core/table/hot_keys.h"
#include "cuda/cache/admission.h"
#include "cuda/cache/pinned_table.h"
#include "cuda/kernels/lookup.h"
#include "cuda/kernels/tiered_lookup.h"

namespace hotrow {

namespace {

// The rest of the fixed bytes pays for aligning the parts that follow.
constexpr uint64_t kPartAlignment = 256;
static_assert(sizeof(AdmissionState) + 12 * kPartAlignment + kMaxPlaces * sizeof(void*) <=
              kCacheFixedBytes);

uint64_t free_gpu_bytes() {
  size_t free_bytes, total_bytes;
  check(cudaMemGetInfo(&free_bytes, &total_bytes), "measuring free GPU memory");
  return free_bytes;
}

CachePlan plan_here(TableConfig config, const TableShape& shape, int device) {
  const auto fall_back = [&](const std::string& why) {
    log_warning(concat("table '", config.name, "' is replicated rather than partitioned: ", why));
    config.cache.placement = Placement::kReplicated;
  };
  if (config.cache.placement == Placement::kPartitioned) {
    if (const std::string why = why_no_peers(config.cache.devices, device); !why.empty()) {
      fall_back(why);
    }
  }
  const CachePlan plan = plan_cache(config, shape, free_gpu_bytes());
  if (config.cache.placement == Placement::kPartitioned && plan.warm_rows == 0 &&
      plan.capacity < shape.table_rows && config.cache.devices.size() > 1) {
    fall_back(shape.is_tiered ? "it is tiered" : "warm rows and a whole index do not both fit");
  }
  return plan;
}

}  // namespace

std::shared_ptr<Cache> Cache::open(const TableConfig& config, std::shared_ptr<HostTable> table,
                                   int device, int place) {
  static auto& pool = *new SharedPool<Cache>;
  current_device();  // Explains why, if there is no GPU at all.
  const BackgroundScope scope(device);
  if (!scope.ok()) {
    int count = 0;
    cudaGetDeviceCount(&count);
    cudaGetLastError();
    fail("found GPU ", device, ", expected a usable one from 0 to ", count - 1);
  }
  const CacheSettings& settings = config.cache;
  std::string key = concat(table.get(), ' ', device, ' ', place, ' ', std::hexfloat,
                           config.default_value, ' ', settings.fraction, ' ',
                           settings.budget_bytes.value_or(0), ' ', static_cast<int>(settings.index),
                           settings.adaptive, settings.start_warm, ' ', settings.processes);
  if (settings.placement == Placement::kPartitioned) {
    for (const int peer : settings.devices)
      key += concat(' ', peer, ' ', settings.replicated_share);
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
      plan_(plan_here(config, table_->shape(), device)),
      memory_(
          device, plan_.total_bytes(),
          concat("Lower gpucacheper or gpucache_bytes_per_table for table '", config.name, "'")) {
  pinned_ = std::make_unique<PinnedTable>(table_->segment());
  if (plan_.warm_rows > 0) warm_ = std::make_unique<WarmRows>(config_, *table_, plan_, device);
  const AdmissionView admission = lay_out();
  load_lookup_kernels();
  if (config_.is_tiered()) outside_ = std::make_unique<Outside>(*this);
  admission_ = std::make_unique<Admission>(device, admission, *table_, warm_.get());
  if (config_.cache.start_warm) {
    const std::vector<int64_t> hot = hot_keys_or_none(config_.folder);
    fill(rank_rows(*table_, table_->epochs().snapshot(), hot, plan_.capacity, true));
  }
  const char* save = std::getenv("HOTROW_SAVE_HOT_KEYS");
  admission_->start(view_.counts_heat && save && save == std::string("1") ? config_.folder : "");
}

Cache::~Cache() = default;

AdmissionView Cache::lay_out() {
  std::byte* cursor = memory_.data();
  const auto take = [&](auto*& part, uint64_t count) {
    part = reinterpret_cast<std::remove_reference_t<decltype(part)>>(cursor);
    cursor += (count * sizeof(*part) + kPartAlignment - 1) & ~(kPartAlignment - 1);
  };
  AdmissionView admission{};
  const std::byte** warm_parts;
  take(admission.state, 1);
  take(warm_parts, kMaxPlaces);
  take(admission.candidates, plan_.list_length);
  take(admission.freed_slots, plan_.list_length);
  take(admission.unused_slots, plan_.capacity);
  take(admission.homes, plan_.capacity);
  take(admission.changes, plan_.changes);
  take(view_.misses.keys, plan_.list_length);
  take(view_.index.entries, plan_.index_bytes() / sizeof(IndexEntry));
  take(view_.slots, (plan_.capacity + plan_.staging_rows) * plan_.row_bytes);
  if (warm_) {
    copy_to_gpu(warm_parts, warm_->parts().data(), warm_->parts().size() * sizeof *warm_parts);
  }

  const TableMemory host = table_->memory();
  view_.host_index = host.index();
  view_.host_index.entries = PinnedTable::on_device(view_.host_index.entries);
  view_.host_changes = PinnedTable::on_device(host.changes());
  view_.host_rows = PinnedTable::on_device(host.rows());
  view_.index = {view_.index.entries, plan_.buckets, plan_.annex_buckets, view_.host_index.seed};
  view_.changes = admission.changes;
  view_.warm_parts = warm_parts;
  view_.readers = &admission.state->readers;
  view_.misses.count = &admission.state->miss_count;
  view_.misses.length = plan_.list_length;
  view_.format = table_->format();
  view_.row_bytes = plan_.row_bytes;
  view_.capacity = plan_.capacity;
  view_.first_warm = plan_.capacity + plan_.staging_rows;
  view_.first_host = view_.first_warm + (warm_ ? warm_->count() : 0);
  view_.places = config_.cache.devices.size();
  view_.default_value = config_.default_value;
  view_.index_is_partial = plan_.index_on_host;
  view_.counts_heat = config_.cache.adaptive && plan_.capacity > 0;
  view_.keys_are_32_bit = table_->keys_are_32_bit();
  admission.cache = view_;
  return admission;
}

void Cache::fill(const std::vector<RankedRow>& rows) {
  std::vector<int64_t> keys;
  for (const RankedRow& row : rows) keys.push_back(row.key);
  admission_->prefetch(keys);
}

void Cache::prefetch(const int64_t* keys, uint64_t count) {
  const auto rows =
      rank_rows(*table_, table_->epochs().snapshot(), {keys, keys + count}, plan_.capacity, false);
  fill(rows);
}

CacheCounters Cache::counters() {
  // To the kernels, a key that only a store has is absent. They count it before it is fetched.
  const uint64_t fetched = outside_ ? outside_->fetched() : 0;
  CacheCounters counters = admission_->counters();
  counters.misses += fetched;
  counters.absent -= fetched;
  return counters;
}

std::vector<int64_t> Cache::hot_keys() { return admission_->hot_keys(); }

}  // namespace hotrow
