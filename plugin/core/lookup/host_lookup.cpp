// Lookups on the CPU.
#include <algorithm>

#include "core/base/parallel.h"
#include "core/lookup/host_table.h"
#include "core/lookup/read_transaction.h"
#include "core/tiers/host_tier.h"

namespace hotrow {
namespace {

// This many keys are prefetched together, which is about how many misses a core can have pending.
constexpr uint64_t kBatch = 32;
constexpr uint64_t kCacheLine = 64;
// The hardware prefetcher takes over after this much of a row.
constexpr uint64_t kRowPrefetchBytes = 512;
// A task must be at least this large to be worth a thread.
constexpr uint64_t kTaskBytes = 2 << 20;

uint64_t keys_per_task(RowFormat format) { return kTaskBytes / (format.bytes() + 2 * kCacheLine); }

}  // namespace

// Finds the rows for one call's keys, all in one generation of the table.
class HostTable::RowFinder {
 public:
  RowFinder(const HostTable& table, const int64_t* keys, uint64_t count,
            const Pooling& pooling = {})
      : table_(table),
        snapshot_(table.epochs().snapshot()),
        epoch_(epoch_to_read()),
        index_(table.memory().index()),
        rows_(table.memory().rows()),
        row_bytes_(table.format().bytes()),
        keys_(keys) {
    table.check_not_stale();
    if (table.store_) ReadTransaction::note_version(table, find_in_all_tiers(count, pooling));
  }

  // Calls visit(i, row) for each key from `begin` to `end`, with null for an absent key. Each
  // batch's index entries and rows are prefetched before the first of them is used.
  template <typename Visit>
  void visit_rows(uint64_t begin, uint64_t end, Visit visit) const {
    if (from_store_) {
      for (uint64_t i = begin; i < end; ++i) visit(i, found_[i]);
      return;
    }
    const Epoch epoch = epoch_;
    // A local copy stays in registers. The member would be read again after every acquire load.
    const HostIndex index = index_;
    for (uint64_t i = begin; i < std::min(begin + kBatch, end); ++i) index.prefetch(key_at(i));
    for (uint64_t first = begin; first < end; first += kBatch) {
      const uint64_t last = std::min(first + kBatch, end);
      const std::byte* found[kBatch];
      for (uint64_t i = first; i < last; ++i) {
        if (i + kBatch < end) index.prefetch(key_at(i + kBatch));
        const std::byte* row = row_at(index.locate(key_at(i), epoch).row);
        for (uint64_t at = 0; row && at < std::min(row_bytes_, kRowPrefetchBytes);
             at += kCacheLine) {
          __builtin_prefetch(row + at);
        }
        found[i - first] = row;
      }
      for (uint64_t i = first; i < last; ++i) visit(i, found[i - first]);
    }
  }

 private:
  Epoch epoch_to_read() const {
    const Snapshot* held = ReadTransaction::snapshot_of(table_);
    return (held ? *held : snapshot_).epoch();
  }

  int64_t key_at(uint64_t i) const { return index_key(keys_[i], table_.keys_are_32_bit()); }

  const std::byte* row_at(uint32_t row) const {
    return row == kNowhere ? nullptr : rows_ + row * row_bytes_;
  }

  // While an update is being applied, the store is a version ahead of host memory. Its rows must
  // not be mixed with hits, so the whole lookup is then answered from the store. This returns the
  // version of the rows.
  uint64_t find_in_all_tiers(uint64_t count, const Pooling& pooling) {
    found_.resize(count);
    const uint64_t cached_version = table_.memory().version_at(epoch_);
    if (table_.newest_fetched_ <= cached_version) {
      const std::vector<uint64_t> missed = find_in_host_memory(count, pooling);
      fetch(missed);
      if (missed.empty() || from_store_->version() == cached_version) return cached_version;
    }
    std::vector<uint64_t> all;
    for (uint64_t i = 0; i < count; ++i) {
      if (pooling.is_member(keys_[i])) all.push_back(i);
    }
    fetch(all);
    return from_store_->version();
  }

  // Returns the positions of the keys that are not there.
  std::vector<uint64_t> find_in_host_memory(uint64_t count, const Pooling& pooling) {
    std::vector<uint64_t> missed;
    for (uint64_t i = 0; i < count; ++i) {
      if (i + kBatch < count) index_.prefetch(key_at(i + kBatch));
      if (!pooling.is_member(keys_[i])) continue;
      const HostIndex::Found held = index_.locate(key_at(i), epoch_);
      found_[i] = row_at(held.row);
      if (found_[i]) {
        note_use(table_.memory(), table_.config_.tier.policy, held.entry);
      } else {
        missed.push_back(i);
      }
    }
    return missed;
  }

  void fetch(const std::vector<uint64_t>& positions) {
    std::vector<int64_t> keys;
    keys.reserve(positions.size());
    for (const uint64_t position : positions) keys.push_back(key_at(position));
    from_store_.reset();  // This frees its connection for the next request.
    from_store_.emplace(table_.fetch(keys));
    for (uint64_t i = 0; i < positions.size(); ++i) found_[positions[i]] = from_store_->rows[i];
  }

  const HostTable& table_;
  const Snapshot snapshot_;
  const Epoch epoch_;
  const HostIndex index_;
  const std::byte* const rows_;
  const uint64_t row_bytes_;
  const int64_t* const keys_;
  std::optional<FetchedRows> from_store_;
  std::vector<const std::byte*> found_;
};

FetchedRows HostTable::fetch(const std::vector<int64_t>& keys) const {
  // Request each distinct key once, at its last occurrence.
  const LocalIndex last_places(keys);
  std::vector<int64_t> distinct;
  std::vector<uint32_t> last(keys.size()), number(keys.size());
  for (uint64_t i = 0; i < keys.size(); ++i) {
    last[i] = last_places.view().find(keys[i])->location;
    number[i] = distinct.size();
    if (last[i] == i) distinct.push_back(keys[i]);
  }
  uint64_t newest = newest_fetched_;
  const auto read = [&] { return store_->fetch(distinct, std::max(version(), newest)); };
  FetchedRows fetched{{}, counters_.count_store_read(keys.size(), read), {}};
  while (newest < fetched.version()) {
    if (newest_fetched_.compare_exchange_weak(newest, fetched.version())) break;
  }
  const RowFormat format = config_.format;
  if (format.storage != Storage::kFp32) fetched.converted.resize(distinct.size() * format.bytes());
  std::vector<const std::byte*> rows(distinct.size());
  for (uint64_t i = 0; i < distinct.size(); ++i) {
    const float* values = fetched.answer.rows[i];
    if (!values) continue;
    note_miss(memory(), distinct[i]);
    rows[i] = reinterpret_cast<const std::byte*>(values);
    if (fetched.converted.empty()) continue;
    std::byte* row = &fetched.converted[i * format.bytes()];
    if (!encode_row(format, values, row)) fail_to_encode(format, concat("key ", distinct[i]));
    rows[i] = row;
  }
  for (const uint32_t place : last) fetched.rows.push_back(rows[number[place]]);
  return fetched;
}

void HostTable::note_uses(const std::vector<int64_t>& keys) const {
  if (config_.tier.policy == OverflowPolicy::kRandom) return;
  const Snapshot snapshot = epochs().snapshot();
  const HostIndex index = memory().index();
  for (const int64_t key : keys) {
    const IndexEntry* entry = index.locate(key, snapshot.epoch()).entry;
    if (entry) note_use(memory(), config_.tier.policy, entry);
  }
}

void HostTable::lookup(const int64_t* keys, uint64_t count, float default_value, float* out) const {
  const RowFormat format = config_.format;
  const RowFinder finder(*this, keys, count);
  const uint64_t step = keys_per_task(format);
  parallel_for((count + step - 1) / step, [&](uint64_t task, bool) {
    const uint64_t begin = task * step, end = std::min(count, begin + step);
    uint64_t absent = 0;
    finder.visit_rows(begin, end, [&](uint64_t i, const std::byte* row) {
      float* values = out + i * format.width;
      if (row) {
        decode_row(format, row, values);
      } else {
        std::fill_n(values, format.width, default_value);
        ++absent;
      }
    });
    counters_.count_lookup(end - begin, absent);
  });
}

void HostTable::pool(const int64_t* keys, uint64_t count, const Pooling& pooling,
                     float default_value, float* out) const {
  const RowFormat format = config_.format;
  const RowFinder finder(*this, keys, count, pooling);
  const uint64_t bags = pooling.bags;
  const uint64_t step = std::max<uint64_t>(1, keys_per_task(format) * bags / (count + bags + 1));
  parallel_for((bags + step - 1) / step, [&](uint64_t task, bool) {
    std::vector<float> values(format.width);
    uint64_t members = 0, absent = 0;
    for (uint64_t bag = task * step; bag < std::min(bags, (task + 1) * step); ++bag) {
      const Pooling::Range range = pooling.range(bag, count);
      float* sums = out + bag * format.width;
      std::fill_n(sums, format.width, 0.0f);
      float total = 0;
      const auto add = [&](uint64_t i, const std::byte* row) {
        if (!pooling.is_member(keys[i])) return;
        ++members;
        absent += !row;
        const float weight = pooling.weights ? pooling.weights[i] : 1;
        if (row) decode_row(format, row, values.data());
        for (uint32_t column = 0; column < format.width; ++column) {
          sums[column] += weight * (row ? values[column] : default_value);
        }
        total += pooling.share(weight);
      };
      if (range.begin < range.end) finder.visit_rows(range.begin, range.end, add);
      for (uint32_t column = 0; column < format.width; ++column) {
        sums[column] = pooling.finish(sums[column], total);
      }
    }
    counters_.count_lookup(members, absent);
  });
}

}  // namespace hotrow
