// Admission and eviction: sampled LFU with exponential decay, in rounds that run wholly on the GPU.
//
// Lookups count accesses in the index entries, for cached and uncached keys alike. A round builds
// histograms of those frequencies for one slice of the index. It gives unused slots to the most
// frequent uncached keys, and then replaces the least frequent cached ones. A key replaces another
// only if its frequency is more than 1.5 times as high, plus two accesses.
//
// Invariant: an entry always points to a complete copy of its key's row, in a slot or on the host.
// Why it holds: rounds and updates of one cache never overlap. A round points each victim back at
// its backing row, waits for the readers (cache_view.h), fills the slot, and only then points the
// new key at it. Frequencies are racy, but they decide only what is cached.
#pragma once

#include "cuda/base/device.h"
#include "cuda/kernels/cache_view.h"

namespace hotrow {

// One bin for each frequency, and a last one for keys that a prefetch asked for.
constexpr uint32_t kRequestedBin = kMaxFrequency + 1;
constexpr uint32_t kFrequencyBins = kRequestedBin + 1;

// A threshold in a histogram. It selects every entry beyond `bin`, and `ties` of those in it.
struct Threshold {
  uint32_t bin, ties;
  uint32_t ties_seen, taken;
};

struct AdmissionState {
  ReaderState readers;
  unsigned long long admissions, evictions;
  uint32_t slots_used;
  uint32_t miss_count;
  uint32_t admitted;  // The number of rows that the last round admitted.

  // Scratch for one round.
  uint32_t cached[kFrequencyBins], uncached[kFrequencyBins];
  Threshold admit, evict;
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
  uint32_t* backing_rows;  // For each used slot, its row's location when it is not cached.
  Change* changes;
  Epoch epoch;  // The epoch that the cache has reached.
};

struct Round {
  uint64_t first_entry, entries;  // The slice of the index to scan.
  uint32_t quota;                 // The slots that this slice may hold.
  uint32_t limit;                 // The most rows to admit. It must fit in the work lists.
  uint32_t halvings;              // How many times to halve the slice's frequencies.
  bool for_prefetch;              // Admit only requested keys, using the whole GPU.
};

// Copies the host index to the GPU, or empties a partial index, and initialises the gates.
void reset_async(const AdmissionView& view, Stream stream);
void run_round_async(const AdmissionView& view, const Round& round, Stream stream);
// Marks `keys`, in device memory, for admission by prefetch rounds.
void request_async(const AdmissionView& view, const int64_t* keys, uint32_t count, Stream stream);
void clear_requests_async(const AdmissionView& view, Stream stream);
// Points the given entries at the warm rows from `first` on. Unless the rows are `trusted` to be
// current, an entry changes only if its warm row still equals its host row.
void link_warm_async(const AdmissionView& view, const uint64_t* entries, uint32_t first,
                     uint32_t count, bool trusted, Stream stream);

void load_admission_kernels();

}  // namespace hotrow
