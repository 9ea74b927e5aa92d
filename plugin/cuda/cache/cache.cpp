#include "cuda/cache/cache.h"

#include "cuda/cache/admission.h"
#include "cuda/cache/pinned_table.h"

namespace hotrow {
namespace {

// kCacheFixedBytes must also cover the padding that aligns each array.
constexpr uint64_t kPartAlignment = 256;
static_assert(sizeof(AdmissionState) + 12 * kPartAlignment + kMaxPartitions * sizeof(void*) <=
              kCacheFixedBytes);

}  // namespace

AdmissionView Cache::lay_out() {
  std::byte* cursor = memory_.data();
  const auto take = [&](auto*& part, uint64_t count) {
    part = reinterpret_cast<std::remove_reference_t<decltype(part)>>(cursor);
    cursor += (count * sizeof(*part) + kPartAlignment - 1) & ~(kPartAlignment - 1);
  };
  AdmissionView admission{};
  const std::byte** warm_parts;
  take(admission.state, 1);
  take(warm_parts, kMaxPartitions);
  take(admission.candidates, plan_.list_length);
  take(admission.freed_slots, plan_.list_length);
  take(admission.unused_slots, plan_.managed_slots());
  take(admission.backing_rows, plan_.managed_slots());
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
  view_.index = {view_.index.entries, plan_.buckets, plan_.overflow_buckets, view_.host_index.seed};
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
  view_.direct_rows = table_->shape().direct_rows();
  view_.first_home = plan_.holds_every_home ? 0 : view_.first_host;
  view_.partitions = config_.cache.devices.size();
  view_.default_value = config_.default_value;
  view_.index_is_partial = plan_.index_on_host;
  view_.counts_accesses = config_.cache.adaptive && plan_.managed_slots() > 0;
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
  const auto rows = rank_rows(*table_, table_->epochs().snapshot(), {keys, keys + count},
                              plan_.managed_slots(), false);
  fill(rows);
}

std::vector<int64_t> Cache::hot_keys() { return admission_->hot_keys(); }

}  // namespace hotrow
