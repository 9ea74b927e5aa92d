#include "core/tiers/host_tier.h"

#include <algorithm>
#include <cstring>
#include <functional>
#include <iterator>
#include <random>

#include "core/config/hot_keys.h"
#include "core/table/table_files.h"

namespace hotrow {
namespace {

using namespace std::chrono_literals;

constexpr auto kRelaxed = std::memory_order_relaxed;
// Background reads are kept short, because lookups may have to wait behind them in the store.
constexpr uint64_t kMaxKeysPerFetch = 16384;
constexpr auto kPauseAfterFailure = 500ms, kClockTick = 100ms;

template <typename Visit>
void for_each_batch(const std::vector<int64_t>& keys, uint64_t step, Visit visit) {
  for (uint64_t first = 0; first < keys.size(); first += step) {
    visit(std::vector(keys.begin() + first, keys.begin() + std::min(first + step, keys.size())));
  }
}

std::chrono::steady_clock::duration seconds(double count) {
  return std::chrono::microseconds(static_cast<int64_t>(count * 1e6));
}

// Returns the saved hot keys followed by the files' first keys, in reverse order.
std::vector<int64_t> choose_warm_keys(const TableConfig& config, uint64_t count) {
  std::vector<int64_t> keys = hot_keys_or_none(config.folder);
  if (config.keys_are_32_bit) {  // The index holds 32-bit keys in signed form.
    keys.erase(std::remove_if(keys.begin(), keys.end(), std::not_fn(fits_32_bits)), keys.end());
    std::transform(keys.begin(), keys.end(), keys.begin(), signed_key32);
  }
  if (count_file_rows(config) > 0) {
    const std::vector<int64_t> leading = TableFiles(config).read_keys(0, count);
    keys.insert(keys.end(), leading.begin(), leading.end());
  }
  keys.resize(std::min(count, keys.size()));
  std::reverse(keys.begin(), keys.end());
  return keys;
}

}  // namespace

void note_use(const TableMemory& memory, OverflowPolicy policy, const IndexEntry* entry) {
  if (policy == OverflowPolicy::kRandom) return;
  std::atomic<uint32_t>& uses = memory.uses()[entry - memory.index().entries];
  if (policy == OverflowPolicy::kOldest) {
    uses.store(memory.header().clock.load(kRelaxed), kRelaxed);
  } else if (const uint32_t count = uses.load(kRelaxed); count < UINT32_MAX) {
    uses.store(count + 1, kRelaxed);  // A racing increment may be lost, which does no harm.
  }
}

// Misses are counted in a direct-mapped table. A new key replaces the one in its slot, unless that
// one has missed twice and is waiting to be admitted.
void note_miss(const TableMemory& memory, int64_t key) {
  const uint64_t hash = key * 0x9E3779B97F4A7C15 >> 32;
  Miss& miss = memory.misses()[hash * memory.shape().miss_slots() >> 32];
  const uint32_t count = miss.count.load(kRelaxed);
  if (count > 1) return;
  miss.count.store(miss.key.load(kRelaxed) == key ? count + 1 : 1, kRelaxed);
  miss.key.store(key, kRelaxed);
  memory.header().has_misses.store(true, kRelaxed);
}

HostTier::HostTier(const TableConfig& config, TableMemory memory, const Epochs& epochs,
                   TableWriter& writer, StoreClient& store)
    : config_(config),
      memory_(memory),
      index_(memory.index()),
      epochs_(epochs),
      writer_(writer),
      store_(store),
      step_(std::min(kMaxKeysPerFetch, memory.shape().max_changes())),
      next_refresh_(Clock::now() + seconds(config.tier.refresh.delay_seconds +
                                           config.tier.refresh.interval_seconds)) {
  const uint64_t rows = memory.shape().rows;
  if (config.cache.start_warm && free_rows() == rows) {
    warm_keys_ = choose_warm_keys(config, rows * config.tier.initial_share);
  }
}

uint64_t HostTier::free_rows() const { return writer_.spare_rows() - memory_.shape().spare_rows; }

const IndexEntry* HostTier::find(int64_t key) const {
  return index_.find(key, memory_.header().epochs.depth);
}

bool HostTier::maintain() {
  const Clock::time_point now = Clock::now();
  memory_.header().clock = now.time_since_epoch() / kClockTick;
  if (now < next_attempt_ || store_is_ahead()) return false;
  try {
    admit_misses();
    return warm() || refresh();
  } catch (const Error&) {
    // Lookups that need the store meet the same failure, and report it.
    next_attempt_ = Clock::now() + kPauseAfterFailure;
    return false;
  }
}

// Once the cache has been full, a key must miss twice to be admitted. So a scan evicts nothing.
void HostTier::admit_misses() {
  if (!memory_.header().has_misses.exchange(false)) return;
  std::vector<int64_t> keys;
  Miss* const misses = memory_.misses();
  const uint32_t required_misses = has_overflowed_ || free_rows() == 0 ? 2 : 1;
  for (Miss *miss = misses, *end = misses + memory_.shape().miss_slots(); miss < end; ++miss) {
    if (miss->count.load(kRelaxed) < required_misses) continue;
    miss->count.store(0, kRelaxed);
    if (const int64_t key = miss->key.load(kRelaxed); !find(key)) keys.push_back(key);
  }
  if (keys.empty()) return;
  if (free_rows() == 0) evict();
  keys.resize(std::min(keys.size(), free_rows()));
  reload(keys);
}

bool HostTier::warm() {
  const uint64_t count = std::min({step_, free_rows(), warm_keys_.size()});
  if (count == 0) {
    warm_keys_ = std::vector<int64_t>();
    return false;
  }
  if (!reload({warm_keys_.rbegin(), warm_keys_.rbegin() + count})) return false;
  warm_keys_.resize(warm_keys_.size() - count);
  return true;
}

bool HostTier::refresh() {
  const RefreshSettings& settings = config_.tier.refresh;
  if (settings.interval_seconds == 0 || settings.share_per_step == 0) return false;
  if (Clock::now() < next_refresh_) return false;
  const uint64_t end = std::min<uint64_t>(
      index_.size(), refreshed_entries_ + settings.share_per_step * index_.size() + 1);
  std::vector<int64_t> keys;
  for (uint64_t i = refreshed_entries_; i < end; ++i) {
    if (index_.entries[i].location != kNowhere) keys.push_back(index_.entries[i].key);
  }
  if (!reload(keys)) return false;
  refreshed_entries_ = end % index_.size();
  if (refreshed_entries_ == 0) next_refresh_ = Clock::now() + seconds(settings.interval_seconds);
  return true;
}

void HostTier::evict() {
  has_overflowed_ = true;
  const OverflowPolicy policy = config_.tier.policy;
  std::atomic<uint32_t>* const uses = memory_.uses();
  std::minstd_rand random(epochs_.generation());
  // Keys are ranked by their priority in the high bits, with random low bits to break ties.
  std::vector<std::pair<uint64_t, int64_t>> ranked;
  index_.for_each(epochs_.snapshot().epoch(), [&](const IndexEntry& entry, uint32_t) {
    std::atomic<uint32_t>& used = uses[&entry - index_.entries];
    const uint64_t priority = used.load(kRelaxed);
    ranked.emplace_back(priority << 32 | random(), entry.key);
    // The counts decay, so that keys that were popular long ago can be evicted.
    if (policy == OverflowPolicy::kLeastUsed) used.store(priority / 2, kRelaxed);
  });
  const uint64_t kept =
      std::min<uint64_t>(ranked.size() * config_.tier.kept_share, ranked.size() - 1);
  std::nth_element(ranked.begin(), ranked.end() - kept, ranked.end());
  std::vector<int64_t> victims;
  for (auto it = ranked.begin(); it < ranked.end() - kept; ++it) victims.push_back(it->second);
  drop(victims);
}

bool HostTier::reload(const std::vector<int64_t>& all_keys) {
  const RowFormat format = config_.format;
  std::vector<std::byte> encoded(format.bytes());
  for_each_batch(all_keys, step_, [&](const std::vector<int64_t>& keys) {
    if (store_is_ahead()) return;
    const StoreClient::Answer answer = store_.fetch(keys, memory_.version());
    store_version_ = answer.version;
    if (store_is_ahead()) return;
    Delta delta;
    std::vector<const float*> rows;
    std::vector<int64_t> admitted;
    for (uint64_t i = 0; i < keys.size(); ++i) {
      const IndexEntry* held = find(keys[i]);
      if (!answer.rows[i] || !encode_row(format, answer.rows[i], encoded.data())) {
        if (held) delta.deleted.push_back(keys[i]);
      } else if (!held || std::memcmp(memory_.rows() + uint64_t{held->location} * encoded.size(),
                                      encoded.data(), encoded.size()) != 0) {
        delta.keys.push_back(keys[i]);
        rows.push_back(answer.rows[i]);
        if (!held) admitted.push_back(keys[i]);
      }
    }
    delta.read_rows = [&](const RowSink& sink) {
      for (uint64_t i = 0; i < rows.size(); ++i) sink(i, rows[i]);
    };
    if (delta.keys.empty() && delta.deleted.empty()) return;
    if (!writer_.apply(delta, memory_.version())) return drop(keys);
    for (const int64_t key : admitted) {
      const IndexEntry* entry = find(key);
      memory_.uses()[entry - index_.entries] = 0;
      note_use(memory_, config_.tier.policy, entry);
    }
  });
  return !store_is_ahead();
}

void HostTier::drop(const std::vector<int64_t>& all_keys) {
  for_each_batch(all_keys, step_, [&](std::vector<int64_t> keys) {
    writer_.apply({{}, std::move(keys), {}}, memory_.version());
  });
}

std::vector<int64_t> HostTier::find_cached(const Delta& delta) const {
  std::vector<int64_t> cached;
  for (const std::vector<int64_t>* keys : {&delta.keys, &delta.deleted}) {
    for (const int64_t key : *keys) {
      const IndexEntry* entry = find(index_key(key, config_.keys_are_32_bit));
      if (entry) cached.push_back(entry->key);
    }
  }
  std::sort(cached.begin(), cached.end());
  cached.erase(std::unique(cached.begin(), cached.end()), cached.end());
  return cached;
}

void HostTier::apply(const Delta& delta, uint64_t version) {
  try {
    // Lookups ask for this version once it is published, and must not have to wait for it.
    store_version_ = store_.wait_for_version(version);
  } catch (const Error&) {
    // The cached rows come from the log. Lookups that need the store report its failure.
  }
  // One generation can change only so many rows. The others are evicted, and return as they miss.
  const std::vector<int64_t> cached = find_cached(delta);
  const uint64_t room = writer_.room();
  if (cached.size() > room) drop({cached.begin() + room, cached.end()});

  const auto is_cached = [&](int64_t key) { return find(index_key(key, config_.keys_are_32_bit)); };
  Delta changes;
  std::copy_if(delta.deleted.begin(), delta.deleted.end(), std::back_inserter(changes.deleted),
               is_cached);
  std::vector<bool> is_taken;
  for (const int64_t key : delta.keys) {
    is_taken.push_back(is_cached(key));
    if (is_taken.back()) changes.keys.push_back(key);
  }
  if (!changes.keys.empty()) {
    changes.read_rows = [&](const RowSink& sink) {
      uint64_t position = 0;
      delta.read_rows([&](uint64_t i, const float* row) {
        if (is_taken[i]) sink(position++, row);
      });
    };
  }
  if (!writer_.apply(changes, version)) fail("an update did not fit in the host tier");
}

}  // namespace hotrow
