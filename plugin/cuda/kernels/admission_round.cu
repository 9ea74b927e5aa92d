#include "cuda/base/runtime.h"
#include "cuda/kernels/admission_round.h"
#include "cuda/kernels/maintenance.cuh"

namespace hotrow {
namespace {

// A background round keeps to a small grid. In the fill this also bounds the rows in flight, and
// so the share of the bus that it takes from lookups.
constexpr uint32_t kBackgroundBlocks = 32, kPrefetchBlocks = 1024;

// Set in an entry's heat from a prefetch's request until its end.
constexpr uint32_t kRequested = 1u << 31;
// What a prefetched key starts with: enough to outlast a scan, little enough to yield to traffic.
constexpr uint32_t kPrefetchedHeat = 4 * kHeatPerSighting;

// A swap costs as much as a miss, so it must gain more than noise would. A key seen once or twice
// never displaces anything, which is what makes a scan harmless.
__device__ bool worth_swapping(uint32_t candidate, uint32_t victim) {
  if (candidate == kRequestedBin) return victim != kRequestedBin;
  return candidate > victim + victim / 2 + 2 * kHeatPerSighting;
}

__device__ uint32_t bin_of(uint32_t heat) {
  return heat & kRequested ? kRequestedBin : min(heat, kMaxHeat);
}

// Calls visit(number, location, heat) for the slice's occupied entries.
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
      if (loaded[i].x != kNowhere)
        visit(first + base + i * thread_count(), loaded[i].x, loaded[i].y);
    }
  }
}

// The host's writer may be marking entries meanwhile, but cannot get past our epoch.
__global__ void reset(const AdmissionView view) {
  const CacheView& cache = view.cache;
  for (uint64_t i = thread_id(); i < cache.index.size(); i += thread_count()) {
    IndexEntry entry{0, kNowhere, 0};
    if (!cache.index_is_partial) entry = load_entry(cache.host_index.entries + i);
    cache.index.entries[i] = {entry.key, from_host(cache, entry.location, view.epoch), 0};
  }
  for (uint64_t i = thread_id(); i < cache.capacity; i += thread_count()) view.unused_slots[i] = i;
  if (thread_id() < kReaderShards)
    cache.readers->shards[thread_id()].entered = Notice::of(view.epoch);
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

// Null if the key is not in the rounds up to `depth`.
__device__ IndexEntry* find(const IndexView& index, int64_t key, uint32_t depth) {
  for (uint32_t i = 0; i < (depth + 1) * kPlacesPerKey; ++i) {
    IndexEntry* place = index.place(key, i % kPlacesPerKey, i / kPlacesPerKey);
    if (holds(load_entry(place), key)) return place;
  }
  return nullptr;
}

// Adds `heat` to a key, or marks it if that is kRequested. A partial index makes room for the key
// by forgetting its coldest uncached neighbour. Threads that race for one place lose only a hint.
__device__ void note(const AdmissionView& view, int64_t key, uint32_t heat) {
  const CacheView& cache = view.cache;
  if (IndexEntry* place = find(cache.index, key, cache.index_is_partial ? 0 : view.epoch.depth)) {
    heat == kRequested ? atomicOr(&place->heat, heat) : atomicAdd(&place->heat, heat);
    return;
  }
  if (!cache.index_is_partial) return;
  const IndexEntry* on_host = find(cache.host_index, key, view.epoch.depth);
  const uint32_t location =
      on_host ? from_host(cache, load_entry(on_host).location, view.epoch) : kNowhere;
  if (location == kNowhere) return;
  IndexEntry* coldest = nullptr;
  int64_t lowest = kRequested;
  for (const uint32_t which : {0, 2, 1, 3}) {
    IndexEntry* place = cache.index.place(key, which);
    const IndexEntry entry = load_entry(place);
    if (holds(entry, key)) return;  // Another thread has just added it.
    const int64_t worth = entry.location == kNowhere ? int64_t{-1} : int64_t{entry.heat};
    if (entry.location >= cache.capacity && worth < lowest) {
      lowest = worth;
      coldest = place;
    }
  }
  if (coldest) store_entry(coldest, {key, location, heat});
}

__global__ void note_misses(const AdmissionView view) {
  const CacheView& cache = view.cache;
  const uint32_t count = min(__ldcg(cache.misses.count), cache.misses.length);
  for (uint64_t i = thread_id(); i < count; i += thread_count()) {
    note(view, __ldcg(reinterpret_cast<const long long*>(cache.misses.keys) + i), kHeatPerSighting);
  }
}

__global__ void note_requests(const AdmissionView view, const int64_t* keys, uint32_t count) {
  for (uint64_t i = thread_id(); i < count; i += thread_count()) note(view, keys[i], kRequested);
}

__global__ void clear_requests(const CacheView cache) {
  scan(cache, 0, cache.index.size(), [&](uint64_t number, uint32_t, uint32_t heat) {
    if (heat & kRequested) {
      __stcg(&cache.index.entries[number].heat, max(heat & ~kRequested, kPrefetchedHeat));
    }
  });
}

// Step 1: count the slice's cached and uncached keys at each heat.
__global__ void census(const AdmissionView view, const Round round) {
  __shared__ uint32_t counts[2][kHeatBins];
  for (uint32_t bin = threadIdx.x; bin < kHeatBins; bin += kThreads) {
    counts[0][bin] = counts[1][bin] = 0;
  }
  __syncthreads();
  scan(view.cache, round.first_entry, round.entries,
       [&](uint64_t, uint32_t location, uint32_t heat) {
         const bool cached = location < view.cache.capacity;
         if (cached || heat > 0) atomicAdd(&counts[cached][bin_of(heat)], 1);
       });
  __syncthreads();
  for (uint32_t bin = threadIdx.x; bin < kHeatBins; bin += kThreads) {
    if (counts[0][bin]) atomicAdd(&view.state->uncached[bin], counts[0][bin]);
    if (counts[1][bin]) atomicAdd(&view.state->cached[bin], counts[1][bin]);
  }
}

// Step 2: give the hottest uncached keys the unused slots, then pair them with the coldest cached
// keys for as long as a swap pays.
__global__ void plan(const AdmissionView view, const Round round) {
  __shared__ uint32_t cached[kHeatBins], uncached[kHeatBins];
  AdmissionState& state = *view.state;
  for (uint32_t bin = threadIdx.x; bin < kHeatBins; bin += kThreads) {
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
  Cut admit{kRequestedBin, 0, 0, 0}, evict{0, 0, 0, 0};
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

// Step 3: list the candidates, point the victims back at their homes, and decay the heat.
// Heat has only risen since the census, so there are at least the planned candidates and at most
// the planned victims: every freed slot finds a tenant.
__global__ void choose(const AdmissionView view, const Round round) {
  const CacheView& cache = view.cache;
  AdmissionState& state = *view.state;
  const uint32_t planned = state.planned;
  if (planned == 0 && round.halvings == 0) return;
  const uint32_t admit_bin = state.admit.bin, evict_bin = state.evict.bin;
  const auto wins_tie = [](Cut& cut) {
    return __ldcg(&cut.ties_seen) < cut.ties && atomicAdd(&cut.ties_seen, 1) < cut.ties;
  };
  scan(cache, round.first_entry, round.entries,
       [&](uint64_t number, uint32_t location, uint32_t heat) {
         IndexEntry& entry = cache.index.entries[number];
         const uint32_t bin = bin_of(heat);
         if (location >= cache.capacity) {
           if (bin > admit_bin || (bin == admit_bin && wins_tie(state.admit))) {
             const uint32_t position = atomicAdd(&state.admit.taken, 1);
             if (position < planned) view.candidates[position] = number;
           }
         } else if (bin < evict_bin || (bin == evict_bin && wins_tie(state.evict))) {
           view.freed_slots[atomicAdd(&state.evict.taken, 1)] = location;
           __stcg(&entry.location, view.homes[location]);
         }
         if (round.halvings > 0 && heat > 0) __stcg(&entry.heat, bin >> round.halvings);
       });
}

// Step 4: wait for every warp that could have seen a victim in its slot.
__global__ void drain(const AdmissionView view) {
  AdmissionState& state = *view.state;
  const uint32_t freed = state.evict.taken;
  if (freed > 0) wait_for_readers(state.readers, Notice::of(view.epoch));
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
    const uint32_t home = view.homes[slot] = __ldcg(&entry.location);
    copy_row(cache.row_at(home), cache.slot_at(slot), cache.row_bytes);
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
  census<<<blocks, kThreads, 0, stream>>>(view, round);
  plan<<<1, kThreads, 0, stream>>>(view, round);
  choose<<<blocks, kThreads, 0, stream>>>(view, round);
  drain<<<1, kReaderShards, 0, stream>>>(view);
  fill<<<blocks, kThreads, 0, stream>>>(view);
  check_launch();
}

void request_async(const AdmissionView& view, const int64_t* keys, uint32_t count, Stream stream) {
  // In a partial index, keys that lost a race for a place find another on the next pass.
  for (uint32_t pass = 0; pass < (view.cache.index_is_partial ? kPlacesPerKey : 1); ++pass) {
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
  load_kernels(note_misses, note_requests, clear_requests, census, plan, choose, drain, fill);
}

}  // namespace hotrow
