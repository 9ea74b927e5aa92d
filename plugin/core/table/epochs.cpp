#include "core/table/epochs.h"

#include <linux/futex.h>
#include <sys/syscall.h>
#include <unistd.h>

#include <algorithm>
#include <climits>

#include "core/base/process.h"

namespace hotrow {
namespace {

using ReaderSlot = SharedEpochs::ReaderSlot;

template <typename Test>
bool any_slot(const SharedEpochs& shared, Test test) {
  return std::any_of(std::begin(shared.slots), std::end(shared.slots), test);
}

void futex_wait(std::atomic<uint32_t>& word, uint32_t seen, std::chrono::microseconds longest) {
  const timespec limit{longest.count() / 1'000'000, longest.count() % 1'000'000 * 1000};
  syscall(SYS_futex, &word, FUTEX_WAIT, seen, &limit);
}

void futex_wake(std::atomic<uint32_t>& word) { syscall(SYS_futex, &word, FUTEX_WAKE, INT_MAX); }

}  // namespace

bool SharedEpochs::has_source(uint64_t source) const {
  return any_slot(*this, [&](const ReaderSlot& slot) { return slot.source == source; });
}

bool SharedEpochs::has_holder_that_needs_reload() const {
  return any_slot(*this, [](const ReaderSlot& slot) { return slot.holder_needs_reload.load(); });
}

Snapshot::Snapshot(const SharedEpochs& shared, ReaderSlot& slot) : slot_(slot) {
  while (true) {
    generation_ = shared.generation;
    ++slot_.readers[generation_ % 2];
    if (shared.generation == generation_) break;
    // The writer advanced in between, and may have looked at the counter before we changed it.
    --slot_.readers[generation_ % 2];
  }
  depth_ = shared.depth;
}

Snapshot::~Snapshot() { --slot_.readers[generation_ % 2]; }

Epochs::Epochs(SharedEpochs& shared, uint64_t source)
    : shared_(shared), source_(source), slot_(&take_slot()), slot_owner_(getpid()) {}

Epochs::~Epochs() {
  if (slot_owner_ == getpid()) release(*slot_);
}

// A forked child inherits the handle, but must count its readers in a slot that dies with it.
ReaderSlot& Epochs::own_slot() const {
  if (slot_owner_ != getpid()) {
    slot_ = &take_slot();
    slot_owner_ = getpid();
  }
  return *slot_;
}

ReaderSlot& Epochs::take_slot() const {
  const uint64_t self = process_stamp(getpid());
  for (int attempt = 0; attempt < 2; ++attempt) {
    for (ReaderSlot& slot : shared_.slots) {
      uint64_t nobody = 0;
      if (slot.process.compare_exchange_strong(nobody, self)) {
        slot.source = source_;
        return slot;
      }
    }
    free_dead_slots();
  }
  fail("at most ", SharedEpochs::kSlots, " processes can share one table");
}

uint32_t Epochs::writer_number(const ReaderSlot& slot) const { return &slot - shared_.slots + 1; }

// The caller owns the slot until the last store. If it is killed before that, the slot belongs to
// a dead process, and the next process to notice repeats these steps.
void Epochs::release(ReaderSlot& slot) const {
  uint32_t writer = writer_number(slot);
  shared_.writer.compare_exchange_strong(writer, 0);
  slot.source = 0;
  slot.first_held_release = 0;
  slot.holder_needs_reload = false;
  slot.pins = 0;
  slot.readers[0] = 0;
  slot.readers[1] = 0;
  slot.process = 0;
}

// Taking the slot over first ensures that only one process clears it.
void Epochs::release_if_dead(ReaderSlot& slot) const {
  uint64_t owner = slot.process;
  if (owner == 0 || process_stamp(process_of(owner)) == owner) return;
  if (slot.process.compare_exchange_strong(owner, process_stamp(getpid()))) release(slot);
}

void Epochs::free_dead_slots() const {
  for (ReaderSlot& slot : shared_.slots) release_if_dead(slot);
}

void Epochs::wait_past(uint32_t generation, std::chrono::microseconds longest) const {
  futex_wait(shared_.generation, generation, longest);
}

void Epochs::wake_all() const { futex_wake(shared_.generation); }

void Epochs::allow_release(uint64_t release, bool needs_reload) {
  own_slot().holder_needs_reload = needs_reload;
  own_slot().first_held_release = release + 1;
  ++shared_.allowances;
  futex_wake(shared_.allowances);
}

Epochs::Hold Epochs::wait_for_allowance(uint64_t release, std::chrono::microseconds longest) const {
  const uint32_t seen = shared_.allowances;
  Hold hold = Hold::kNone;
  for (const ReaderSlot& slot : shared_.slots) {
    const uint64_t first_held = slot.first_held_release;
    if (first_held == 0 || first_held > release) continue;
    hold = std::max(hold, slot.holder_needs_reload ? Hold::kUntilReload : Hold::kUntilReady);
  }
  if (hold != Hold::kNone) futex_wait(shared_.allowances, seen, longest);
  return hold;
}

// We count the pin and then read the fence, and the writer raises the fence and then reads the
// counts. So either we see the fence and retreat, or it sees the pin and waits.
bool Epochs::try_to_pin() {
  if (shared_.is_fenced) return false;  // Retries must not keep the writer waiting.
  ++own_slot().pins;
  if (!shared_.is_fenced) return true;
  unpin();
  return false;
}

bool Epochs::has_pins() const {
  return any_slot(shared_, [](const ReaderSlot& slot) { return slot.pins > 0; });
}

bool Epochs::try_to_write() {
  if (const uint32_t writer = shared_.writer) release_if_dead(shared_.slots[writer - 1]);
  uint32_t nobody = 0;
  if (!shared_.writer.compare_exchange_strong(nobody, writer_number(own_slot()))) return false;
  shared_.is_fenced = false;  // The previous writer may have ended while it waited for pins.
  return true;
}

bool Epochs::has_other_sources() const {
  const auto is_other = [&](const ReaderSlot& slot) {
    const uint64_t source = slot.source;
    return source != 0 && source != source_;
  };
  if (any_slot(shared_, is_other)) free_dead_slots();
  return any_slot(shared_, is_other);
}

void Epochs::advance(uint32_t depth) {
  shared_.depth = depth;
  ++shared_.generation;
  shared_.is_fenced = false;
  wake_all();
}

bool Epochs::has_old_readers() const {
  const uint32_t old_parity = (shared_.generation + 1) % 2;
  return any_slot(shared_, [&](const ReaderSlot& slot) { return slot.readers[old_parity] > 0; });
}

}  // namespace hotrow
