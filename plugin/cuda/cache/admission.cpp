#include "cuda/cache/admission.h"

#include <unistd.h>

#include <algorithm>
#include <chrono>
#include <cstdlib>
#include <set>
#include <utility>

#include "core/base/log.h"
#include "core/config/hot_keys.h"
#include "cuda/kernels/update_round.h"

namespace hotrow {
namespace {

using namespace std::chrono_literals;

// A round scans one slice of the index. Hashing makes each slice a fair sample of the keys, so each
// can be given its share of the slots independently.
constexpr uint64_t kSliceEntries = 1 << 20;
// Frequencies halve each time this many keys have been looked up for each cache slot. Under a power
// law, a key at the margin is then accessed a few times in a half-life, which is enough to rank it.
constexpr uint64_t kHalfLifePerSlot = 128;
// The most that a round copies. Rounds must be short, because a caller's cudaDeviceSynchronize
// waits for it.
constexpr uint64_t kRoundBytes = 2 << 20;
constexpr std::chrono::microseconds kBusyPause = 100us, kSettledPause = 20ms;
// Hot keys are saved this often, or less often if saving would take over a 200th of the time.
constexpr auto kSavePause = 5s;
constexpr int kPausePerSave = 200;
using Clock = std::chrono::steady_clock;

struct Registry {
  std::mutex mutex;
  std::set<Admission*> all;
  const pid_t process = getpid();
};

Registry& registry() {
  static auto& instance = *new Registry;
  return instance;
}

}  // namespace

Admission::Admission(int device, const AdmissionView& view, const HostTable& table,
                     const WarmRows* warm)
    : device_(device),
      view_(view),
      table_(table),
      snapshot_(new Snapshot(table.epochs().snapshot())),
      slice_ages_((view.cache.index.size() + kSliceEntries - 1) / kSliceEntries) {
  void* pinned;
  check(cudaMallocHost(&pinned, sizeof(AdmissionState)), "allocating pinned memory");
  state_.reset(static_cast<AdmissionState*>(pinned));
  load_admission_kernels();
  load_update_kernels();
  view_.epoch = snapshot_->epoch();
  version_ = table_.memory().version_at(view_.epoch);
  check(cudaMemsetAsync(view_.state, 0, sizeof(AdmissionState), stream_), "clearing the cache");
  reset_async(view_, stream_);
  if (const CacheView& cache = view_.cache; cache.holds_every_home()) {
    // The writer changes only the home rows of keys that have an entry in our snapshot, and the
    // next generation copies those again.
    check(cudaMemcpyAsync(cache.slots, table_.memory().rows(),
                          uint64_t{cache.direct_rows} * cache.row_bytes, cudaMemcpyHostToDevice,
                          stream_),
          "copying the table to the GPU");
  }
  if (warm) link(*warm);
  stream_.wait();
}

void Admission::link(const WarmRows& warm) {
  const uint32_t list_length = view_.cache.misses.length;
  for (uint64_t done = 0; done < warm.count(); done += list_length) {
    const uint32_t count = std::min<uint64_t>(list_length, warm.count() - done);
    check(cudaMemcpyAsync(view_.candidates, warm.entries() + done, count * sizeof(uint64_t),
                          cudaMemcpyHostToDevice, stream_),
          "sending the list of warm rows");
    link_warm_async(view_, view_.candidates, done, count,
                    warm.generation() == snapshot_->generation(), stream_);
  }
}

Admission::~Admission() {
  const std::lock_guard lock(registry().mutex);
  registry().all.erase(this);
  stop();
}

void Admission::start(std::string hot_keys_folder) {
  if (!hot_keys_folder.empty()) hot_keys_saver_.emplace(std::move(hot_keys_folder));
  mark_ = std::make_unique<HostTable::CacheMark>(table_, *snapshot_);
  [[maybe_unused]] static const int registered = std::atexit(stop_all);
  const std::lock_guard lock(registry().mutex);
  registry().all.insert(this);
  thread_ = std::thread([this] {
    try {
      run();
    } catch (const std::exception& error) {
      give_up(error.what());
    }
  });
}

// A cache that no longer follows its table would serve stale rows, so its lookups fail from now on.
void Admission::give_up(const std::string& cause) {
  record_gpu_fault(concat("the cache on GPU ", device_, " has failed: ", cause));
  log_error(gpu_fault());
  // The snapshot stops the host from reusing rows that a replayed CUDA graph could still read, and
  // so it also stops updates. If the context has failed, no kernel can run again, and it can go.
  const BackgroundScope scope(device_);
  const std::lock_guard lock(mutex_);
  if (cudaStreamSynchronize(stream_) == cudaSuccess) return;
  mark_.reset();
  snapshot_.reset();
}

void Admission::stop_all() {
  if (getpid() != registry().process) return;  // A forked child has none of the threads.
  const std::lock_guard lock(registry().mutex);
  for (Admission* admission : registry().all) admission->stop();
}

void Admission::stop() {
  if (!thread_.joinable()) return;
  stopping_ = true;
  table_.epochs().wake_all();
  thread_.join();
  save_hot_keys();
}

void Admission::save_hot_keys() noexcept {
  if (!hot_keys_saver_) return;
  try {
    // Without new hits, the cache has learnt nothing since the list on disk was written.
    const uint64_t hits = counters().hits;
    if (std::exchange(hits_when_saved_, hits) != hits) hot_keys_saver_->save(hot_keys());
  } catch (const std::exception& error) {
    log_warning(concat("the hot keys were not saved: ", error.what()));
  }
}

// The host is never more than one generation ahead, because it waits for us to release our
// snapshot.
void Admission::follow_table() {
  std::unique_ptr<const Snapshot> next(new Snapshot(table_.epochs().snapshot()));
  view_.epoch = next->epoch();
  run_update_async(view_, table_.memory().header().change_counts[view_.epoch.parity], stream_);
  stream_.wait();
  version_ = table_.memory().version_at(view_.epoch);
  mark_ = std::make_unique<HostTable::CacheMark>(table_, *next);
  snapshot_ = std::move(next);
}

void Admission::run() {
  exchange_device(device_);
  const BackgroundScope scope(device_);
  std::chrono::microseconds pause = kSettledPause;
  uint64_t lookups = 0;
  uint64_t rounds_due = 0;  // Until every slice has been scanned since the last change.
  Clock::time_point next_save = Clock::now() + kSavePause;
  while (!stopping_) {
    table_.epochs().wait_past(snapshot_->generation(), pause);
    std::unique_lock lock(mutex_);
    if (table_.epochs().generation() != snapshot_->generation()) follow_table();
    if (!view_.cache.counts_accesses) {
      stream_.wait();  // This notices a failed context, as the rounds do in an adaptive cache.
      continue;
    }
    Round round{};
    if (rounds_due > 0) {
      --rounds_due;
      round = next_round(lookups);
      run_round_async(view_, round, stream_);
    }
    const CacheCounters now = read_state();
    const uint64_t admitted = round.entries > 0 ? state_->admitted : 0;
    const uint64_t previous = std::exchange(lookups, now.hits + now.misses);
    if (lookups != previous || admitted > 0) rounds_due = slice_ages_.size();
    const bool productive = admitted > 0 && admitted * 8 >= round.limit;
    pause = productive ? kBusyPause : std::min(pause * 2, kSettledPause);
    if (const Clock::time_point due = Clock::now(); due >= next_save) {
      lock.unlock();
      save_hot_keys();
      next_save = due + std::max<Clock::duration>(kSavePause, (Clock::now() - due) * kPausePerSave);
    }
  }
}

Round Admission::next_round(uint64_t lookups) {
  const CacheView& cache = view_.cache;
  const uint64_t slices = slice_ages_.size(), slice = next_slice_++ % slices;
  const auto share = [&](uint64_t whole, uint64_t part) { return whole * part / slices; };
  const uint64_t age = lookups / (kHalfLifePerSlot * cache.capacity);
  Round round{};
  round.first_entry = share(cache.index.size(), slice);
  round.entries = share(cache.index.size(), slice + 1) - round.first_entry;
  round.quota = share(cache.capacity, slice + 1) - share(cache.capacity, slice);
  round.limit =
      std::min<uint64_t>({kRoundBytes / cache.row_bytes, cache.misses.length, cache.capacity});
  round.halvings = std::min<uint64_t>(age - std::exchange(slice_ages_[slice], age), 8);
  return round;
}

CacheCounters Admission::read_state() {
  check(cudaMemcpyAsync(state_.get(), view_.state, sizeof(AdmissionState), cudaMemcpyDeviceToHost,
                        stream_),
        "reading the cache's counters");
  stream_.wait();
  CacheCounters counters{0, 0, 0, state_->admissions, state_->evictions};
  for (const ReaderShard& shard : state_->readers.shards) {
    counters.hits += shard.hits;
    counters.misses += shard.misses;
    counters.absent += shard.absent;
  }
  return counters;
}

CacheCounters Admission::counters() {
  const BackgroundScope scope(device_);
  const std::lock_guard lock(mutex_);
  return read_state();
}

void Admission::prefetch(const std::vector<int64_t>& keys) {
  if (keys.empty()) return;
  const BackgroundScope scope(device_);
  const std::lock_guard lock(mutex_);
  const uint32_t list_length = view_.cache.misses.length;
  // No round is running, so the candidate list can serve as a buffer for the keys.
  auto* staging = reinterpret_cast<int64_t*>(view_.candidates);
  for (size_t done = 0; done < keys.size(); done += list_length) {
    const uint32_t count = std::min<size_t>(list_length, keys.size() - done);
    check(cudaMemcpyAsync(staging, &keys[done], count * sizeof(int64_t), cudaMemcpyHostToDevice,
                          stream_),
          "sending keys to prefetch");
    request_async(view_, staging, count, stream_);
  }
  const Round whole_index{0, view_.cache.index.size(), view_.cache.capacity, list_length, 0, true};
  do {
    run_round_async(view_, whole_index, stream_);
    read_state();
  } while (state_->planned > 0);
  clear_requests_async(view_, stream_);
  stream_.wait();
}

std::vector<int64_t> Admission::hot_keys() {
  const BackgroundScope scope(device_);
  const std::lock_guard lock(mutex_);
  const IndexView& index = view_.cache.index;
  std::vector<IndexEntry> slice(std::min(kSliceEntries, index.size()));
  const CacheView& cache = view_.cache;
  // For a partitioned table the list continues past the cached keys, so that the next start can
  // choose its warm rows from it.
  const uint64_t warm_rows = cache.first_host - cache.first_warm;
  std::vector<std::vector<int64_t>> by_frequency(2 * (kMaxFrequency + 1));
  for (uint64_t first = 0; first < index.size(); first += slice.size()) {
    const uint64_t count = std::min<uint64_t>(slice.size(), index.size() - first);
    check(cudaMemcpyAsync(slice.data(), index.entries + first, count * sizeof(IndexEntry),
                          cudaMemcpyDeviceToHost, stream_),
          "reading the cache's index");
    stream_.wait();
    for (uint64_t i = 0; i < count; ++i) {
      const auto [key, location, frequency] = slice[i];
      const bool cached = location < cache.capacity;
      if (location < cache.first_host || (warm_rows > 0 && location != kNowhere && frequency > 0)) {
        by_frequency[std::min(frequency, kMaxFrequency) + (cached ? kMaxFrequency + 1 : 0)]
            .push_back(key);
      }
    }
  }
  std::vector<int64_t> keys;
  for (auto bin = by_frequency.rbegin(); bin != by_frequency.rend(); ++bin) {
    keys.insert(keys.end(), bin->begin(), bin->end());
  }
  keys.resize(std::min(keys.size(), cache.capacity + warm_rows));
  return keys;
}

}  // namespace hotrow
