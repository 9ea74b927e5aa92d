// Epoch-based reclamation (EBR) for a table that several processes share.
//
// The table has a generation number, and each update adds one to it. A reader registers under the
// current generation for the length of a lookup, by holding a Snapshot. It never waits.
//
// Invariant: every registered reader is in the current generation or the one before it, and no row
// or index entry that a registered reader can reach is overwritten.
//
// Why it holds: the single writer advances the generation, and then waits until the previous
// generation has no readers before it reuses a row or advances again. A reader increments its
// counter and then re-reads the generation. All of these accesses are sequentially consistent, so
// either the reader sees the new generation and retries, or the writer sees the reader and waits.
// As only two generations are ever in use, counters are indexed by the generation's parity.
//
// Each process counts its readers in a slot of its own. The counts of a process that has died can
// therefore be discarded, and it blocks nothing. A process that is only stopped blocks the writer.
//
// A reader that can neither keep to an old generation nor start again takes a pin instead, which is
// the shared side of a writer-preferring lock. Before the writer makes a new version visible, it
// raises a fence against new pins, and waits for the others to go.
#pragma once

#include <sys/types.h>

#include <atomic>
#include <chrono>
#include <cstdint>

#include "core/table/index.h"

namespace hotrow {

// This lives in shared memory, and starts out as zeros.
struct SharedEpochs {
  static constexpr uint32_t kSlots = 512;

  // Belongs to one open handle of the table in one process.
  struct alignas(64) ReaderSlot {
    std::atomic<uint64_t> process;     // The owner's process_stamp, or zero if the slot is free.
    std::atomic<uint64_t> source;      // Identifies the files that the handle was opened for.
    std::atomic<uint32_t> readers[2];  // Indexed by the parity of the readers' generation.
    // A model's slot holds back the releases that the model is not ready for. This is the first of
    // them, or zero for none. See release_follower.h.
    std::atomic<uint64_t> first_held_release;
    std::atomic<bool> holder_needs_reload;
    std::atomic<uint32_t> pins;
  };

  std::atomic<uint32_t> generation;
  std::atomic<uint32_t> depth;   // See Epoch::depth.
  std::atomic<uint32_t> writer;  // One more than the writer's slot number, or zero for no writer.
  // Changes whenever a slot holds back less.
  std::atomic<uint32_t> allowances;
  std::atomic<bool> is_fenced;
  ReaderSlot slots[kSlots];

  bool has_source(uint64_t source) const;
  bool has_holder_that_needs_reload() const;
};

// Keeps one generation's rows and index entries readable for as long as it exists.
class HOTROW_API Snapshot {
 public:
  Snapshot(const SharedEpochs& shared, SharedEpochs::ReaderSlot& slot);
  ~Snapshot();
  Snapshot(const Snapshot&) = delete;
  Snapshot& operator=(const Snapshot&) = delete;

  uint32_t generation() const { return generation_; }
  Epoch epoch() const { return {generation_ % 2, depth_}; }

 private:
  SharedEpochs::ReaderSlot& slot_;
  uint32_t generation_, depth_;
};

// One handle's registration in SharedEpochs.
class HOTROW_API Epochs {
 public:
  Epochs(SharedEpochs& shared, uint64_t source);
  ~Epochs();
  Epochs(const Epochs&) = delete;
  Epochs& operator=(const Epochs&) = delete;

  Snapshot snapshot() const { return Snapshot(shared_, own_slot()); }
  uint32_t generation() const { return shared_.generation; }
  // Sleeps for at most `longest`, until `generation` has passed or someone calls wake_all.
  void wait_past(uint32_t generation, std::chrono::microseconds longest) const;
  void wake_all() const;

  // Makes this handle the writer, unless a living process already is.
  bool try_to_write();
  // Whether the table is shared with a handle that was opened for other files.
  bool has_other_sources() const;

  void allow_release(uint64_t release, bool needs_reload);

  // Keeps the table at its version until `unpin`. It fails while the fence is up.
  bool try_to_pin();
  void unpin() { --own_slot().pins; }

  // Only the writer calls these.
  enum class Hold { kNone, kUntilReady, kUntilReload };
  // If a model holds this release back, it sleeps until that may have changed, or for `longest`.
  Hold wait_for_allowance(uint64_t release, std::chrono::microseconds longest) const;
  void raise_fence() { shared_.is_fenced = true; }
  bool has_pins() const;
  // Also lowers the fence.
  void advance(uint32_t depth);
  bool has_old_readers() const;
  void free_dead_slots() const;

 private:
  SharedEpochs::ReaderSlot& own_slot() const;
  SharedEpochs::ReaderSlot& take_slot() const;
  void release(SharedEpochs::ReaderSlot& slot) const;
  void release_if_dead(SharedEpochs::ReaderSlot& slot) const;
  uint32_t writer_number(const SharedEpochs::ReaderSlot& slot) const;

  SharedEpochs& shared_;
  const uint64_t source_;
  mutable std::atomic<SharedEpochs::ReaderSlot*> slot_;
  mutable std::atomic<pid_t> slot_owner_;
};

}  // namespace hotrow
