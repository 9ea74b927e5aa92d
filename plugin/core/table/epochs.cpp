#include "core/table/epochs.h"

#include <linux/futex.h>
#include <sys/syscall.h>
#include <unistd.h>

#include <algorithm>
#include <climits>

#include "core/base/process.h"

namespace hotrow {
namespace {

using Seat = SharedEpochs::Seat;

// Stands in for the process while a seat is being cleared.
constexpr uint64_t kVacating = 1;

template <typename Test>
bool any_seat(const SharedEpochs& shared, Test test) {
  return std::any_of(std::begin(shared.seats), std::end(shared.seats), test);
}

}  // namespace

bool SharedEpochs::has_source(uint64_t source) const {
  return any_seat(*this, [&](const Seat& seat) { return seat.source == source; });
}

// The writer advances and then counts; we count and then look again. One sees the other.
Snapshot::Snapshot(const SharedEpochs& shared, Seat& seat) : seat_(seat) {
  for (;;) {
    generation_ = shared.generation;
    ++seat_.readers[generation_ % 2];
    if (shared.generation == generation_) break;
    --seat_.readers[generation_ % 2];
  }
  depth_ = shared.depth;
}

Snapshot::~Snapshot() { --seat_.readers[generation_ % 2]; }

Epochs::Epochs(SharedEpochs& shared, uint64_t source)
    : shared_(shared), source_(source), seat_(&take_seat()) {}

Epochs::~Epochs() {
  const uint64_t process = seat_.load()->process;
  if (process_of(process) == getpid()) vacate(*seat_, process);
}

// A forked child inherits the handle, but must count its readers in a seat that dies with it.
Seat& Epochs::own_seat() const {
  Seat* seat = seat_;
  if (process_of(seat->process) != getpid()) seat_ = seat = &take_seat();
  return *seat;
}

Seat& Epochs::take_seat() const {
  const uint64_t self = process_stamp(getpid());
  for (int attempt = 0; attempt < 2; ++attempt) {
    for (Seat& seat : shared_.seats) {
      if (uint64_t nobody = 0; seat.process.compare_exchange_strong(nobody, self)) {
        seat.source = source_;
        return seat;
      }
    }
    free_seats_of_the_dead();
  }
  fail("found ", SharedEpochs::kSeats, " processes sharing one table, expected fewer");
}

void Epochs::vacate(Seat& seat, uint64_t process) const {
  if (!seat.process.compare_exchange_strong(process, kVacating)) return;
  uint32_t as_writer = &seat - shared_.seats + 1;
  shared_.writer.compare_exchange_strong(as_writer, 0);
  seat.source = seat.readers[0] = seat.readers[1] = 0;
  seat.process = 0;
}

void Epochs::vacate_if_dead(Seat& seat) const {
  const uint64_t process = seat.process;
  if (process > kVacating && process_stamp(process_of(process)) != process) vacate(seat, process);
}

void Epochs::free_seats_of_the_dead() const {
  for (Seat& seat : shared_.seats) vacate_if_dead(seat);
}

void Epochs::wait_past(uint32_t generation, std::chrono::microseconds longest) const {
  const timespec limit{longest.count() / 1'000'000, longest.count() % 1'000'000 * 1000};
  syscall(SYS_futex, &shared_.generation, FUTEX_WAIT, generation, &limit);
}

void Epochs::wake_all() const { syscall(SYS_futex, &shared_.generation, FUTEX_WAKE, INT_MAX); }

bool Epochs::try_to_write() {
  if (const uint32_t writer = shared_.writer) vacate_if_dead(shared_.seats[writer - 1]);
  uint32_t nobody = 0;
  return shared_.writer.compare_exchange_strong(nobody, &own_seat() - shared_.seats + 1);
}

bool Epochs::has_other_sources() const {
  const auto is_other = [&](const Seat& seat) {
    const uint64_t source = seat.source;
    return source != 0 && source != source_;
  };
  if (any_seat(shared_, is_other)) free_seats_of_the_dead();
  return any_seat(shared_, is_other);
}

void Epochs::advance(uint32_t depth) {
  shared_.depth = depth;
  ++shared_.generation;
  wake_all();
}

bool Epochs::has_old_readers() const {
  const uint32_t old = (shared_.generation + 1) % 2;
  return any_seat(shared_, [&](const Seat& seat) { return seat.readers[old] > 0; });
}

}  // namespace hotrow
