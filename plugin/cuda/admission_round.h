// The writing side of the cache: one round of admission and eviction, run wholly on the GPU.
// Rounds of one cache never overlap.
#pragma once

#include "cuda/cache_view.h"
#include "cuda/device.h"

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
  ReaderShard shards[kReaderShards];
  unsigned long long admissions, evictions;
  uint32_t slots_used;  // Slots are handed out in order, and after that only reused.
  uint32_t miss_count;
  uint32_t admitted;  // By the last round.

  // Scratch for one round.
  uint32_t cached[kHeatBins], uncached[kHeatBins];
  Cut admit, evict;
  uint32_t planned, planned_new_slots, first_new_slot;
};

struct AdmissionView {
  CacheView cache;
  AdmissionState* state;
  uint64_t* candidates;  // Entry numbers.
  uint32_t* freed_slots;
};

struct Round {
  uint64_t first_entry, entries;  // The slice of the index to look at.
  uint32_t quota;                 // The slots that this slice may hold.
  uint32_t limit;                 // The most rows to admit; no more than the lists hold.
  uint32_t halvings;              // Of the slice's heat.
  bool for_prefetch;              // Admit requested keys alone, with the whole GPU.
};

// Copies the host index to the GPU, or empties a partial index.
void reset_index_async(const AdmissionView& view, Stream stream);
void run_round_async(const AdmissionView& view, const Round& round, Stream stream);
// Marks `keys`, in device memory, for admission by prefetch rounds.
void request_async(const AdmissionView& view, const int64_t* keys, uint32_t count, Stream stream);
void clear_requests_async(const AdmissionView& view, Stream stream);

void load_admission_kernels();

}  // namespace hotrow
