#include "cuda/kernels/maintenance.cuh"
#include "cuda/kernels/update_round.h"

namespace hotrow {
namespace {

// Each warp has one row in flight, so this bounds the PCIe bandwidth that an update takes.
constexpr uint32_t kBlocks = 8;

__device__ bool is_cached(const CacheView& cache, uint32_t location) {
  return location < cache.capacity;
}

// Calls visit(change) with a whole warp, for each change that `wants` it.
template <typename Wants, typename Visit>
__device__ void by_warps(const AdmissionView& view, Wants wants, Visit visit) {
  const uint32_t count = view.state->change_count;
  for (uint64_t first = thread_id() - lane_id(); first < count; first += thread_count()) {
    const uint64_t own = first + lane_id();
    uint32_t waiting = __ballot_sync(kWholeWarp, own < count && wants(view.changes[own]));
    for (; waiting != 0; waiting &= waiting - 1) visit(view.changes[first + __ffs(waiting) - 1]);
  }
}

// Step 1: turn the host's changes into this index's. A full index has the host's layout. A partial
// one simply drops an uncached key, whose lookups then go to the host's index.
__global__ void translate(const AdmissionView view, uint32_t count) {
  const CacheView& cache = view.cache;
  if (thread_id() == 0) atomicAdd(&cache.readers->update_sequence, 1);
  for (uint64_t i = thread_id(); i < count; i += thread_count()) {
    const uint4 word = __ldcg(
        reinterpret_cast<const uint4*>(cache.host_changes + (view.epoch.mark(i) - kFirstMark)));
    const Change on_host = reinterpret_cast<const Change&>(word);
    const int64_t key = load_entry(cache.host_index.entries + on_host.entry).key;
    uint32_t after = cache.location_of_host_row(on_host.after);
    // A partial index keeps the entry of a cached key that goes home, and so needs that location.
    if (cache.index_is_partial && after == kNowhere)
      after = or_home(after, key, cache.direct_rows, cache.first_home);
    const auto add = [&](IndexEntry* cell, uint32_t before) {
      if (is_cached(cache, before)) view.backing_rows[before] = after;
      view.changes[atomicAdd(&view.state->change_count, 1)] = {
          static_cast<uint64_t>(cell - cache.index.entries), before, after};
    };
    if (!cache.index_is_partial) {
      IndexEntry* cell = cache.index.entries + on_host.entry;
      if (on_host.before == kNowhere) store_entry(cell, {key, kNowhere, 0});
      add(cell, __ldcg(&cell->location));
      continue;
    }
    for (uint32_t which = 0; which < kCellsPerKey; ++which) {
      IndexEntry* cell = cache.index.cell(key, which);
      const IndexEntry entry = load_entry(cell);
      const bool seen = which >= kBucketEntries &&
                        cell == cache.index.cell(key, which - kBucketEntries);  // Equal buckets.
      if (!holds(entry, key) || seen) continue;
      if (is_cached(cache, entry.location)) {
        add(cell, entry.location);
      } else {
        __stcg(&cell->location, kNowhere);
      }
    }
  }
}

// Step 2: copy the new values of cached rows to the staging slots, so that they stay hits while
// their own slots still serve the old generation. Rows that do not fit are read from the host.
__global__ void stage(const AdmissionView view, uint32_t least_frequency) {
  const CacheView& cache = view.cache;
  const uint32_t room = cache.first_warm - cache.capacity;
  by_warps(
      view,
      [&](const Change& change) {
        return is_cached(cache, change.before) && is_row(change.after) &&
               change.after >= cache.first_host && __ldcg(&view.state->staged_count) < room &&
               __ldcg(&cache.index.entries[change.entry].frequency) >= least_frequency;
      },
      [&](Change& change) {
        const std::byte* row = cache.row_at(change.after);
        uint32_t position = lane_id() == 0 ? atomicAdd(&view.state->staged_count, 1) : 0;
        position = __shfl_sync(kWholeWarp, position, 0);
        if (position >= room) return;
        copy_row(row, cache.slot_at(cache.capacity + position), cache.row_bytes);
        if (lane_id() == 0) change.after = cache.capacity + position;
      });
}

// Step 2, if the slots are a direct table's home rows: fill those whose keys are about to return.
// Every reader still finds an entry for these keys, so none reads their slots.
__global__ void copy_home(const AdmissionView view) {
  const CacheView& cache = view.cache;
  const auto key_of = [&](const Change& change) -> uint64_t {
    return cache.index.entries[change.entry].key;
  };
  by_warps(
      view,
      [&](const Change& change) {
        return change.after == kNowhere && key_of(change) < cache.direct_rows;
      },
      [&](const Change& change) {
        copy_row(cache.row_at(cache.first_host + key_of(change)), cache.slot_at(key_of(change)),
                 cache.row_bytes);
      });
}

// Step 3: mark the changed entries. From here on, their meaning depends on the reader's epoch.
__global__ void mark(const AdmissionView view) {
  for (uint64_t i = thread_id(); i < view.state->change_count; i += thread_count()) {
    __stcg(&view.cache.index.entries[view.changes[i].entry].location, view.epoch.mark(i));
  }
}

// Step 4: switch each gate between two of its launches.
__global__ void switch_gates(const AdmissionView view) {
  ReaderState& readers = view.state->readers;
  wait_for_readers(readers, EpochWord::of(view.epoch) | EpochWord::kAskGate);
  const uint32_t parity = view.epoch.parity;
  while (threadIdx.x < kGates &&
         atomicCAS(&readers.gates[threadIdx.x], parity ^ 1, parity) != (parity ^ 1)) {
    __nanosleep(200);
  }
  __syncthreads();
  // Every block of the old epoch has registered by now.
  wait_for_readers(readers, EpochWord::of(view.epoch));
}

// Step 5: give the cached rows their new values, and replace the marks.
__global__ void refill(const AdmissionView view) {
  const CacheView& cache = view.cache;
  by_warps(
      view,
      [&](const Change& change) { return is_cached(cache, change.before) && is_row(change.after); },
      [&](const Change& change) {
        copy_row(cache.row_at(change.after), cache.slot_at(change.before), cache.row_bytes);
        __threadfence();
        __syncwarp();
        if (lane_id() == 0) __stcg(&cache.index.entries[change.entry].location, change.before);
      });
  for (uint64_t i = thread_id(); i < view.state->change_count; i += thread_count()) {
    const Change change = view.changes[i];
    if (is_cached(cache, change.before)) {
      if (is_row(change.after)) continue;
      view.unused_slots[atomicSub(&view.state->slots_used, 1) - 1] = change.before;
      atomicAdd(&view.state->evictions, 1);
    }
    // Only the host's index keeps a tombstone for a partial one, whose entries must all be rows.
    const bool drops = cache.index_is_partial && change.after == kDeleted;
    __stcg(&cache.index.entries[change.entry].location, drops ? kNowhere : change.after);
  }
}

// Step 6: wait until no reader can hold a mark, and so free the changes and the staging slots.
__global__ void finish(const AdmissionView view) {
  wait_for_readers(view.state->readers, EpochWord::of(view.epoch));
  view.state->change_count = view.state->staged_count = 0;
  if (thread_id() == 0) atomicAdd(&view.cache.readers->update_sequence, 1);
}

}  // namespace

void run_update_async(const AdmissionView& view, uint32_t count, Stream stream) {
  translate<<<kBlocks, kThreads, 0, stream>>>(view, count);
  if (view.cache.holds_every_home()) {
    copy_home<<<kBlocks, kThreads, 0, stream>>>(view);
  } else {
    for (const uint32_t least_frequency : {kSampledFrequency, 0u}) {
      stage<<<kBlocks, kThreads, 0, stream>>>(view, least_frequency);
    }
  }
  mark<<<kBlocks, kThreads, 0, stream>>>(view);
  switch_gates<<<1, kReaderShards, 0, stream>>>(view);
  refill<<<kBlocks, kThreads, 0, stream>>>(view);
  finish<<<1, kReaderShards, 0, stream>>>(view);
  check_launch();
}

void load_update_kernels() {
  load_kernels(translate, stage, copy_home, mark, switch_gates, refill, finish);
}

}  // namespace hotrow
