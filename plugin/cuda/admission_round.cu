#include "cuda/admission_round.h"
#include "cuda/reader.cuh"
#include "cuda/runtime.h"

namespace hotrow {
namespace {

constexpr uint32_t kThreads = 256;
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

__device__ uint64_t thread_id() { return uint64_t{blockIdx.x} * blockDim.x + threadIdx.x; }
__device__ uint64_t thread_count() { return uint64_t{gridDim.x} * blockDim.x; }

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

__global__ void reset_index(const CacheView cache) {
  for (uint64_t i = thread_id(); i < cache.index.size(); i += thread_count()) {
    IndexEntry entry{0, kNowhere, 0};
    if (!cache.index_is_partial) entry = cache.host_index.entries[i];
    if (entry.location != kNowhere) entry.location += cache.capacity;
    cache.index.entries[i] = entry;
  }
}

// Adds `heat` to a key, or marks it if that is kRequested. A partial index makes room for the key
// by forgetting its coldest uncached neighbour. Threads that race for one place lose only a hint.
__device__ void note(const CacheView& cache, int64_t key, uint32_t heat) {
  IndexEntry* coldest = nullptr;
  int64_t lowest = kRequested;
  for (const uint32_t which : {0, 2, 1, 3}) {
    IndexEntry* place = cache.index.place(key, which);
    const IndexEntry entry = load_entry(place);
    if (entry.location != kNowhere && entry.key == key) {
      heat == kRequested ? atomicOr(&place->heat, heat) : atomicAdd(&place->heat, heat);
      return;
    }
    const int64_t worth = entry.location == kNowhere ? int64_t{-1} : int64_t{entry.heat};
    if (entry.location >= cache.capacity && worth < lowest) {
      lowest = worth;
      coldest = place;
    }
  }
  if (!cache.index_is_partial || !coldest) return;
  if (const IndexEntry* on_host = cache.host_index.find(key)) {
    store_entry(coldest, {key, cache.capacity + on_host->location, heat});
  }
}

__global__ void note_misses(const CacheView cache) {
  const uint32_t count = min(__ldcg(cache.misses.count), cache.misses.length);
  for (uint64_t i = thread_id(); i < count; i += thread_count()) {
    note(cache, __ldcg(reinterpret_cast<const long long*>(cache.misses.keys) + i),
         kHeatPerSighting);
  }
}

__global__ void note_requests(const CacheView cache, const int64_t* keys, uint32_t count) {
  for (uint64_t i = thread_id(); i < count; i += thread_count()) note(cache, keys[i], kRequested);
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

// Step 3: list the candidates, point the victims back at their host rows, and decay the heat.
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
           const IndexEntry* on_host = cache.index_is_partial ? cache.host_index.find(entry.key)
                                                              : cache.host_index.entries + number;
           __stcg(&entry.location, cache.capacity + on_host->location);
         }
         if (round.halvings > 0 && heat > 0) __stcg(&entry.heat, bin >> round.halvings);
       });
}

// Step 4: wait for every warp that could have seen a victim in its slot. Those warps are already
// running and wait for nothing, and later ones count in the other phase, so this ends.
__global__ void drain(const AdmissionView view) {
  AdmissionState& state = *view.state;
  const uint32_t freed = state.evict.taken;
  if (freed > 0) {
    ReaderShard& shard = state.shards[threadIdx.x];
    const unsigned long long phase = __ldcg(&shard.entered) >> kPhaseBit;
    __threadfence();
    const unsigned long long entered =
        atomicExch(&shard.entered, (phase ^ 1) << kPhaseBit) & ~(1ull << kPhaseBit);
    while (atomicCAS(&shard.left[phase], entered, 0) != entered) __nanosleep(1000);
    __threadfence();
  }
  if (threadIdx.x == 0) {
    state.admitted = min(min(state.planned, state.admit.taken), freed + state.planned_new_slots);
    state.first_new_slot = state.slots_used;
    state.slots_used += state.admitted - freed;
    state.admissions += state.admitted;
    state.evictions += freed;
  }
}

// Step 5: copy each candidate's row into its slot, and only then point the index at it.
template <typename Word>
__global__ void fill(const AdmissionView view) {
  const CacheView& cache = view.cache;
  const AdmissionState& state = *view.state;
  const uint32_t freed = state.evict.taken;
  for (uint64_t i = thread_id() / kWarpSize; i < state.admitted; i += thread_count() / kWarpSize) {
    IndexEntry& entry = cache.index.entries[view.candidates[i]];
    const uint32_t slot = i < freed ? view.freed_slots[i] : state.first_new_slot + (i - freed);
    const auto* from = reinterpret_cast<const Word*>(cache.row_at(__ldcg(&entry.location)));
    auto* to = reinterpret_cast<Word*>(cache.slots + uint64_t{slot} * cache.row_bytes);
    for (uint32_t word = lane_id(); word < cache.row_bytes / sizeof(Word); word += kWarpSize) {
      to[word] = from[word];
    }
    __threadfence();
    __syncwarp();
    if (lane_id() == 0) __stcg(&entry.location, slot);
  }
}

void check_launch() { check(cudaGetLastError(), "launching cache maintenance"); }

}  // namespace

void reset_index_async(const AdmissionView& view, Stream stream) {
  reset_index<<<kPrefetchBlocks, kThreads, 0, stream>>>(view.cache);
  check_launch();
}

void run_round_async(const AdmissionView& view, const Round& round, Stream stream) {
  const uint32_t blocks = round.for_prefetch ? kPrefetchBlocks : kBackgroundBlocks;
  if (view.cache.index_is_partial && !round.for_prefetch) {
    note_misses<<<blocks, kThreads, 0, stream>>>(view.cache);
  }
  census<<<blocks, kThreads, 0, stream>>>(view, round);
  plan<<<1, kThreads, 0, stream>>>(view, round);
  choose<<<blocks, kThreads, 0, stream>>>(view, round);
  drain<<<1, kReaderShards, 0, stream>>>(view);
  const uint32_t row_bytes = view.cache.row_bytes;
  const auto fill_rows = row_bytes % 16 == 0  ? fill<uint4>
                         : row_bytes % 4 == 0 ? fill<uint32_t>
                                              : fill<uint16_t>;
  fill_rows<<<blocks, kThreads, 0, stream>>>(view);
  check_launch();
}

void request_async(const AdmissionView& view, const int64_t* keys, uint32_t count, Stream stream) {
  // In a partial index, keys that lost a race for a place find another on the next pass.
  for (uint32_t pass = 0; pass < (view.cache.index_is_partial ? kPlacesPerKey : 1); ++pass) {
    note_requests<<<(count + kThreads - 1) / kThreads, kThreads, 0, stream>>>(view.cache, keys,
                                                                              count);
  }
  check_launch();
}

void clear_requests_async(const AdmissionView& view, Stream stream) {
  clear_requests<<<kPrefetchBlocks, kThreads, 0, stream>>>(view.cache);
  check_launch();
}

void load_admission_kernels() {
  load_kernels(note_misses, note_requests, clear_requests, census, plan, choose, drain, fill<uint4>,
               fill<uint32_t>, fill<uint16_t>);
}

}  // namespace hotrow
