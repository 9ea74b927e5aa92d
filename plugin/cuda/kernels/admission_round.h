// The writing side of the cache: one round of admission and eviction, run wholly on the GPU.
// Rounds of one cache never overlap.
#pragma once

#include "cuda/base/device.h"
#include "cuda/kernels/cache_view.h"

namespace hotrow {

// One bin for each heat, and a last one for keys that a prefetch asked for.
constexpr uint32_t kRequestedBin = kMaxHeat + 1;
constexpr uint32_t kHeatBins = kRequestedBin + 1;

// Takes every entry beyond `bin`, and `ties` of those in it.
struct Cut {
  uint32_t bin, ties;
  uint32_t ties_seen, taken;
};

struct AdmissionState {
  ReaderState readers;
  unsigned long long admissions, evictions;
  uint32_t slots_used;
  uint32_t miss_count;
  uint32_t admitted;  // By the last round.

  // Scratch for one round.
  uint32_t cached[kHeatBins], uncached[kHeatBins];
  Cut admit, evict;
  uint32_t planned, planned_new_slots, first_new_slot;

  // Scratch for one update.
  uint32_t change_count, staged_count;
};

struct AdmissionView {
  CacheView cache;
  AdmissionState* state;
  uint64_t* candidates;  // Entry numbers.
  uint32_t* freed_slots;
  uint32_t* unused_slots;  // A stack, from position `slots_used` on.
  uint32_t* homes;         // For each used slot, where its row is when it is not cached.
  Change* changes;
  Epoch epoch;  // That the cache has reached.
};

struct Round {
  uint64_t first_entry, entries;  // The slice of the index to look at.
  uint32_t quota;                 // The slots that this slice may hold.
  uint32_t limit;                 // The most rows to admit; no more than the lists hold.
  uint32_t halvings;              // Of the slice's heat.
  bool for_prefetch;              // Admit requested keys alone, with the whole GPU.
};

// Copies the host index to the GPU, or empties a partial index, and opens the gates.
void reset_async(const AdmissionView& view, Stream stream);
void run_round_async(const AdmissionView& view, const Round& round, Stream stream);
// Marks `keys`, in device memory, for admission by prefetch rounds.
void request_async(const AdmissionView& view, const int64_t* keys, uint32_t count, Stream stream);
void clear_requests_async(const AdmissionView& view, Stream stream);
// Points the given entries at warm rows `first` and on. Unless `trusted`, only where a warm row is
// still equal to the entry's host row.
void link_warm_async(const AdmissionView& view, const uint64_t* entries, uint32_t first,
                     uint32_t count, bool trusted, Stream stream);

void load_admission_kernels();

}  // namespace hotrow
