#include "cuda/base/runtime.h"
#include "cuda/kernels/admission_round.h"
#include "cuda/kernels/maintenance.cuh"

namespace hotrow {
namespace {

// A background round uses a small grid. In the fill, that also bounds the rows in flight, and so
// the PCIe bandwidth that it takes from lookups.
constexpr uint32_t kBackgroundBlocks = 32, kPrefetchBlocks = 1024;

// This bit is set in the frequency of a key that a prefetch has requested, until the prefetch ends.
constexpr uint32_t kRequested = 1u << 31;
// A prefetched key's initial frequency. It survives a scan, but yields to real traffic.
constexpr uint32_t kPrefetchedFrequency = 4 * kFrequencyPerAccess;

// A swap costs as much as a miss, so the gain must exceed the noise. A key that was accessed once
// or twice never evicts anything, which makes the cache scan-resistant.
__device__ bool worth_swapping(uint32_t candidate, uint32_t victim) {
  if (candidate == kRequestedBin) return victim != kRequestedBin;
  return candidate > victim + victim / 2 + 2 * kFrequencyPerAccess;
}

__device__ uint32_t bin_of(uint32_t frequency) {
  return frequency & kRequested ? kRequestedBin : min(frequency, kMaxFrequency);
}

// Calls visit(number, location, frequency) for the slice's occupied entries.
template <typename Visit>
__device__ void scan(const CacheView& cache, uint64_t first, uint64_t count, Visit visit) {
  constexpr int kInFlight = 8;
  for (uint64_t base = thread_id(); base < count; base += kInFlight * thread_count()) {
    uint2 loaded[kInFlight];
#pragma unroll
    for (int i = 0; i < kInFlight; ++i) {
      const uint64_t at = base + i * thread_count();
      const auto* pair = reinterpret_cast<const uint2*>(&cache.index.entries[first + at].location);
      loaded[i] = at < count ? __ldcg(pair) : uint2{kNowhere, 0};
    }
#pragma unroll
    for (int i = 0; i < kInFlight; ++i) {
      if (loaded[i].x != kNowhere) {
        visit(first + base + i * thread_count(), loaded[i].x, loaded[i].y);
      }
    }
  }
}

// The host's writer may be marking entries meanwhile, but our snapshot keeps it within one epoch.
__global__ void reset(const AdmissionView view) {
  const CacheView& cache = view.cache;
  for (uint64_t i = thread_id(); i < cache.index.size(); i += thread_count()) {
    IndexEntry entry{0, kNowhere, 0};
    if (!cache.index_is_partial) entry = load_entry(cache.host_index.entries + i);
    cache.index.entries[i] = {entry.key, from_host(cache, entry.location, view.epoch), 0};
  }
  if (cache.holds_every_home()) {
    view.state->admissions = cache.capacity;
  } else {
    for (uint64_t i = thread_id(); i < cache.capacity; i += thread_count())
      view.unused_slots[i] = i;
  }
  if (thread_id() < kReaderShards) {
    cache.readers->shards[thread_id()].entered = EpochWord::of(view.epoch);
  }
  if (thread_id() < kGates) cache.readers->gates[thread_id()] = view.epoch.parity;
}

__global__ void link_warm(const CacheView cache, const uint64_t* entries, uint32_t first,
                          uint32_t count, bool trusted) {
  for (uint64_t i = thread_id() / kWarpSize; i < count; i += thread_count() / kWarpSize) {
    IndexEntry& entry = cache.index.entries[entries[i]];
    const uint32_t location = entry.location, warm = cache.first_warm + first + i;
    bool same = location != kNowhere;
    for (uint32_t at = lane_id(); same && !trusted && at < cache.row_bytes / 2; at += kWarpSize) {
      same = reinterpret_cast<const uint16_t*>(cache.row_at(location))[at] ==
             reinterpret_cast<const uint16_t*>(cache.row_at(warm))[at];
    }
    if (__all_sync(kWholeWarp, same) && lane_id() == 0) entry.location = warm;
  }
}

// Returns null if the key is not in the rounds up to `depth`.
__device__ IndexEntry* find(const IndexView& index, int64_t key, uint32_t depth) {
  for (uint32_t i = 0; i < (depth + 1) * kCellsPerKey; ++i) {
    IndexEntry* cell = index.cell(key, i % kCellsPerKey, i / kCellsPerKey);
    if (holds(load_entry(cell), key)) return cell;
  }
  return nullptr;
}

// Adds `frequency` to a key, or marks it if that is kRequested. A partial index makes room for
// the key by dropping the least frequent uncached key in its cells. A race loses only a hint.
__device__ void record_access(const AdmissionView& view, int64_t key, uint32_t frequency) {
  const CacheView& cache = view.cache;
  if (IndexEntry* cell = find(cache.index, key, cache.index_is_partial ? 0 : view.epoch.depth)) {
    if (frequency == kRequested) {
      atomicOr(&cell->frequency, frequency);
    } else {
      atomicAdd(&cell->frequency, frequency);
    }
    return;
  }
  if (!cache.index_is_partial) return;
  const IndexEntry* on_host = find(cache.host_index, key, view.epoch.depth);
  uint32_t location =
      on_host ? from_host(cache, load_entry(on_host).location, view.epoch) : kNowhere;
  location = or_home(location, key, cache.direct_rows, cache.first_home);
  if (location == kNowhere) return;
  IndexEntry* coldest = nullptr;
  int64_t lowest = kRequested;
  for (const uint32_t which : {0, 2, 1, 3}) {
    IndexEntry* cell = cache.index.cell(key, which);
    const IndexEntry entry = load_entry(cell);
    if (holds(entry, key)) return;  // Another thread has just added it.
    const int64_t worth = entry.location == kNowhere ? int64_t{-1} : int64_t{entry.frequency};
    if (entry.location >= cache.capacity && worth < lowest) {
      lowest = worth;
      coldest = cell;
    }
  }
  if (coldest) store_entry(coldest, {key, location, frequency});
}

__global__ void note_misses(const AdmissionView view) {
  const CacheView& cache = view.cache;
  const uint32_t count = min(__ldcg(cache.misses.count), cache.misses.length);
  for (uint64_t i = thread_id(); i < count; i += thread_count()) {
    record_access(view, __ldcg(reinterpret_cast<const long long*>(cache.misses.keys) + i),
                  kFrequencyPerAccess);
  }
}

__global__ void note_requests(const AdmissionView view, const int64_t* keys, uint32_t count) {
  for (uint64_t i = thread_id(); i < count; i += thread_count())
    record_access(view, keys[i], kRequested);
}

__global__ void clear_requests(const CacheView cache) {
  scan(cache, 0, cache.index.size(), [&](uint64_t number, uint32_t, uint32_t frequency) {
    if (frequency & kRequested) {
      __stcg(&cache.index.entries[number].frequency,
             max(frequency & ~kRequested, kPrefetchedFrequency));
    }
  });
}

// Step 1: build histograms of the frequencies of the slice's cached and uncached keys.
__global__ void build_histograms(const AdmissionView view, const Round round) {
  __shared__ uint32_t counts[2][kFrequencyBins];
  for (uint32_t bin = threadIdx.x; bin < kFrequencyBins; bin += kThreads) {
    counts[0][bin] = counts[1][bin] = 0;
  }
  __syncthreads();
  scan(view.cache, round.first_entry, round.entries,
       [&](uint64_t, uint32_t location, uint32_t frequency) {
         const bool cached = location < view.cache.capacity;
         if (cached || frequency > 0) atomicAdd(&counts[cached][bin_of(frequency)], 1);
       });
  __syncthreads();
  for (uint32_t bin = threadIdx.x; bin < kFrequencyBins; bin += kThreads) {
    if (counts[0][bin]) atomicAdd(&view.state->uncached[bin], counts[0][bin]);
    if (counts[1][bin]) atomicAdd(&view.state->cached[bin], counts[1][bin]);
  }
}

// Step 2: give the hottest uncached keys the unused slots, then pair them with the coldest cached
// keys for as long as a swap is worthwhile.
__global__ void plan(const AdmissionView view, const Round round) {
  __shared__ uint32_t cached[kFrequencyBins], uncached[kFrequencyBins];
  AdmissionState& state = *view.state;
  for (uint32_t bin = threadIdx.x; bin < kFrequencyBins; bin += kThreads) {
    cached[bin] = state.cached[bin];
    uncached[bin] = state.uncached[bin];
    state.cached[bin] = state.uncached[bin] = 0;
  }
  __syncthreads();
  if (threadIdx.x > 0) return;

  uint32_t held = 0;
  for (const uint32_t count : cached) held += count;
  uint32_t unused =
      min(round.quota - min(held, round.quota), view.cache.capacity - state.slots_used);
  Threshold admit{kRequestedBin, 0, 0, 0}, evict{0, 0, 0, 0};
  uint32_t planned = 0, new_slots = 0;
  while (planned < round.limit) {
    const uint32_t waiting = min(uncached[admit.bin] - admit.ties, round.limit - planned);
    uint32_t moved = 0;
    if (waiting == 0) {
      if (admit.bin == 1 || round.for_prefetch) break;
      admit = {admit.bin - 1, 0, 0, 0};
    } else if (unused > 0) {
      moved = min(waiting, unused);
      unused -= moved;
      new_slots += moved;
    } else if (!worth_swapping(admit.bin, evict.bin)) {
      break;
    } else if (evict.ties == cached[evict.bin]) {
      evict = {evict.bin + 1, 0, 0, 0};
    } else {
      moved = min(waiting, cached[evict.bin] - evict.ties);
      evict.ties += moved;
    }
    admit.ties += moved;
    planned += moved;
  }
  state.admit = admit;
  state.evict = evict;
  state.planned = planned;
  state.planned_new_slots = new_slots;
  __stcg(&state.miss_count, 0u);
}

// Step 3: list the candidates, point the victims back at their backing rows, and decay frequencies.
// Frequencies have only risen since step 1, so there are at least the planned candidates and at
// most the planned victims. Every freed slot is therefore refilled.
__global__ void choose(const AdmissionView view, const Round round) {
  const CacheView& cache = view.cache;
  AdmissionState& state = *view.state;
  const uint32_t planned = state.planned;
  if (planned == 0 && round.halvings == 0) return;
  const uint32_t admit_bin = state.admit.bin, evict_bin = state.evict.bin;
  const auto wins_tie = [](Threshold& threshold) {
    return __ldcg(&threshold.ties_seen) < threshold.ties &&
           atomicAdd(&threshold.ties_seen, 1) < threshold.ties;
  };
  scan(cache, round.first_entry, round.entries,
       [&](uint64_t number, uint32_t location, uint32_t frequency) {
         IndexEntry& entry = cache.index.entries[number];
         const uint32_t bin = bin_of(frequency);
         if (location >= cache.capacity) {
           if (bin > admit_bin || (bin == admit_bin && wins_tie(state.admit))) {
             const uint32_t position = atomicAdd(&state.admit.taken, 1);
             if (position < planned) view.candidates[position] = number;
           }
         } else if (bin < evict_bin || (bin == evict_bin && wins_tie(state.evict))) {
           view.freed_slots[atomicAdd(&state.evict.taken, 1)] = location;
           __stcg(&entry.location, view.backing_rows[location]);
         }
         if (round.halvings > 0 && frequency > 0) __stcg(&entry.frequency, bin >> round.halvings);
       });
}

// Step 4: wait for every warp that could have seen a victim in its slot.
__global__ void drain(const AdmissionView view) {
  AdmissionState& state = *view.state;
  const uint32_t freed = state.evict.taken;
  if (freed > 0) wait_for_readers(state.readers, EpochWord::of(view.epoch));
  if (threadIdx.x == 0) {
    state.admitted = min(min(state.planned, state.admit.taken), freed + state.planned_new_slots);
    state.first_new_slot = state.slots_used;
    state.slots_used += state.admitted - freed;
    state.admissions += state.admitted;
    state.evictions += freed;
  }
}

// Step 5: copy each candidate's row into its slot, and only then point the index at it.
__global__ void fill(const AdmissionView view) {
  const CacheView& cache = view.cache;
  const AdmissionState& state = *view.state;
  const uint32_t freed = state.evict.taken;
  for (uint64_t i = thread_id() / kWarpSize; i < state.admitted; i += thread_count() / kWarpSize) {
    IndexEntry& entry = cache.index.entries[view.candidates[i]];
    const uint32_t slot =
        i < freed ? view.freed_slots[i] : view.unused_slots[state.first_new_slot + (i - freed)];
    const uint32_t backing_row = view.backing_rows[slot] = __ldcg(&entry.location);
    copy_row(cache.row_at(backing_row), cache.slot_at(slot), cache.row_bytes);
    __threadfence();
    __syncwarp();
    if (lane_id() == 0) __stcg(&entry.location, slot);
  }
}

}  // namespace

void reset_async(const AdmissionView& view, Stream stream) {
  reset<<<kPrefetchBlocks, kThreads, 0, stream>>>(view);
  check_launch();
}

void run_round_async(const AdmissionView& view, const Round& round, Stream stream) {
  const uint32_t blocks = round.for_prefetch ? kPrefetchBlocks : kBackgroundBlocks;
  if (view.cache.index_is_partial && !round.for_prefetch) {
    note_misses<<<blocks, kThreads, 0, stream>>>(view);
  }
  build_histograms<<<blocks, kThreads, 0, stream>>>(view, round);
  plan<<<1, kThreads, 0, stream>>>(view, round);
  choose<<<blocks, kThreads, 0, stream>>>(view, round);
  drain<<<1, kReaderShards, 0, stream>>>(view);
  fill<<<blocks, kThreads, 0, stream>>>(view);
  check_launch();
}

void request_async(const AdmissionView& view, const int64_t* keys, uint32_t count, Stream stream) {
  // In a partial index, keys that lost a race for a cell find another on the next pass.
  for (uint32_t pass = 0; pass < (view.cache.index_is_partial ? kCellsPerKey : 1); ++pass) {
    note_requests<<<(count + kThreads - 1) / kThreads, kThreads, 0, stream>>>(view, keys, count);
  }
  check_launch();
}

void clear_requests_async(const AdmissionView& view, Stream stream) {
  clear_requests<<<kPrefetchBlocks, kThreads, 0, stream>>>(view.cache);
  check_launch();
}

void link_warm_async(const AdmissionView& view, const uint64_t* entries, uint32_t first,
                     uint32_t count, bool trusted, Stream stream) {
  link_warm<<<kPrefetchBlocks, kThreads, 0, stream>>>(view.cache, entries, first, count, trusted);
  check_launch();
}

void load_admission_kernels() {
  load_kernels(note_misses, note_requests, clear_requests, build_histograms, plan, choose, drain,
               fill);
}

}  // namespace hotrow
