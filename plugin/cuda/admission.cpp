#include "cuda/admission.h"

#include <unistd.h>

#include <algorithm>
#include <chrono>
#include <cstdlib>
#include <set>
#include <utility>

#include "core/hot_keys.h"

namespace hotrow {
namespace {

using namespace std::chrono_literals;

// Hashing makes each slice a fair sample of the keys, so each can be balanced by itself.
constexpr uint64_t kSliceEntries = 1 << 20;
// Heat halves each time this many keys have been looked up for each cache slot. Under a power law
// the marginal key is then seen a few times a half-life, which is enough to rank it.
constexpr uint64_t kHalfLifePerSlot = 128;
// Keeps a round short, because a caller's cudaDeviceSynchronize waits for it.
constexpr uint64_t kRoundBytes = 2 << 20;
constexpr std::chrono::microseconds kBusyPause = 100us, kSettledPause = 20ms;
// Saves are this far apart, or further if they would take over a 200th of the time.
constexpr auto kSavePause = 5s;
constexpr int kPausePerSave = 200;
using Clock = std::chrono::steady_clock;

struct Running {
  std::mutex mutex;
  std::set<Admission*> all;
  const pid_t process = getpid();
};

Running& running() {
  static auto& instance = *new Running;
  return instance;
}

}  // namespace

Admission::Admission(int device, const AdmissionView& view)
    : device_(device),
      view_(view),
      slice_ages_((view.cache.index.size() + kSliceEntries - 1) / kSliceEntries) {
  void* pinned;
  check(cudaMallocHost(&pinned, sizeof(AdmissionState)), "allocating pinned memory");
  state_.reset(static_cast<AdmissionState*>(pinned));
  load_admission_kernels();
  check(cudaMemsetAsync(view_.state, 0, sizeof(AdmissionState), stream_), "clearing the cache");
  reset_index_async(view_, stream_);
  stream_.wait();
}

Admission::~Admission() {
  const std::lock_guard lock(running().mutex);
  running().all.erase(this);
  stop();
}

void Admission::start(std::string hot_keys_folder) {
  hot_keys_folder_ = std::move(hot_keys_folder);
  [[maybe_unused]] static const int registered = std::atexit(stop_all);
  const std::lock_guard lock(running().mutex);
  running().all.insert(this);
  thread_ = std::thread([this] {
    try {
      follow_traffic();
    } catch (const std::exception& error) {
      log(concat("cache admission has stopped: ", error.what()));
    }
  });
}

void Admission::stop_all() {
  if (getpid() != running().process) return;  // A forked child has none of the threads.
  const std::lock_guard lock(running().mutex);
  for (Admission* admission : running().all) admission->stop();
}

void Admission::stop() {
  if (!thread_.joinable()) return;
  {
    const std::lock_guard lock(mutex_);
    stopping_ = true;
  }
  wake_.notify_all();
  thread_.join();
  save_hot_keys();
}

void Admission::save_hot_keys() noexcept {
  if (hot_keys_folder_.empty()) return;
  try {
    // A cache that has served nothing since knows no better than the list on disk.
    const uint64_t hits = counters().hits;
    if (std::exchange(hits_when_saved_, hits) != hits) write_hot_keys(hot_keys_folder_, hot_keys());
  } catch (const std::exception& error) {
    log(concat("the hot keys were not saved: ", error.what()));
  }
}

void Admission::follow_traffic() {
  check(cudaSetDevice(device_), "selecting the cache's GPU");
  const BackgroundScope scope(device_);
  std::chrono::microseconds pause = kBusyPause;
  uint64_t lookups = 0;
  uint64_t rounds_owed = 0;  // Until every slice has been seen since the last change.
  Clock::time_point next_save = Clock::now() + kSavePause;
  std::unique_lock lock(mutex_);
  while (!wake_.wait_for(lock, pause, [this] { return stopping_; })) {
    Round round{};
    if (rounds_owed > 0) {
      --rounds_owed;
      round = next_round(lookups);
      run_round_async(view_, round, stream_);
    }
    const CacheCounters now = read_state();
    const uint64_t admitted = round.entries > 0 ? state_->admitted : 0;
    const uint64_t previous = std::exchange(lookups, now.hits + now.misses);
    if (lookups != previous || admitted > 0) rounds_owed = slice_ages_.size();
    const bool productive = admitted > 0 && admitted * 8 >= round.limit;
    pause = productive ? kBusyPause : std::min(pause * 2, kSettledPause);
    if (const Clock::time_point due = Clock::now(); due >= next_save) {
      lock.unlock();
      save_hot_keys();
      lock.lock();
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
  for (const ReaderShard& shard : state_->shards) {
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
  // No round is running, so its candidate list is free to carry the keys.
  auto* staging = reinterpret_cast<int64_t*>(view_.candidates);
  for (size_t done = 0; done < keys.size(); done += list_length) {
    const uint32_t count = std::min<size_t>(list_length, keys.size() - done);
    check(cudaMemcpyAsync(staging, &keys[done], count * sizeof(int64_t), cudaMemcpyHostToDevice,
                          stream_),
          "sending keys to prefetch");
    request_async(view_, staging, count, stream_);
  }
  const Round everywhere{0, view_.cache.index.size(), view_.cache.capacity, list_length, 0, true};
  do {
    run_round_async(view_, everywhere, stream_);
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
  std::vector<std::vector<int64_t>> by_heat(kMaxHeat + 1);
  for (uint64_t first = 0; first < index.size(); first += slice.size()) {
    const uint64_t count = std::min<uint64_t>(slice.size(), index.size() - first);
    check(cudaMemcpyAsync(slice.data(), index.entries + first, count * sizeof(IndexEntry),
                          cudaMemcpyDeviceToHost, stream_),
          "reading the cache's index");
    stream_.wait();
    for (uint64_t i = 0; i < count; ++i) {
      if (slice[i].location >= view_.cache.capacity) continue;
      by_heat[std::min(slice[i].heat, kMaxHeat)].push_back(slice[i].key);
    }
  }
  std::vector<int64_t> keys;
  for (auto bin = by_heat.rbegin(); bin != by_heat.rend(); ++bin) {
    keys.insert(keys.end(), bin->begin(), bin->end());
  }
  return keys;
}

}  // namespace hotrow
