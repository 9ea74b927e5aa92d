// How the processes that share a table agree on its generation, and on who writes the next.
// Readers never wait. The writer waits for the readers of the previous generation, and for no
// process that has died.
#pragma once

#include <atomic>
#include <chrono>
#include <cstdint>
#include <optional>

#include "core/table/index.h"

namespace hotrow {

// Lies in shared memory, and starts as zeros.
struct SharedEpochs {
  static constexpr uint32_t kSeats = 512;

  // One open handle of the table in one process.
  struct alignas(64) Seat {
    std::atomic<uint64_t> process;     // Its stamp; zero in a free seat.
    std::atomic<uint64_t> source;      // Names the files that it stands for.
    std::atomic<uint32_t> readers[2];  // By the parity of their generation.
  };

  std::atomic<uint32_t> generation;
  std::atomic<uint32_t> depth;
  std::atomic<uint32_t> writer;  // Its seat's number plus one, or zero.
  Seat seats[kSeats];

  bool has_source(uint64_t source) const;
};

// Keeps one generation's rows and index entries readable for as long as it lives.
class HOTROW_API Snapshot {
 public:
  Snapshot(const SharedEpochs& shared, SharedEpochs::Seat& seat);
  ~Snapshot();
  Snapshot(const Snapshot&) = delete;
  Snapshot& operator=(const Snapshot&) = delete;

  uint32_t generation() const { return generation_; }
  Epoch epoch() const { return {generation_ % 2, depth_}; }

 private:
  SharedEpochs::Seat& seat_;
  uint32_t generation_, depth_;
};

// One handle's part in SharedEpochs.
class Epochs {
 public:
  Epochs(SharedEpochs& shared, uint64_t source);
  ~Epochs();
  Epochs(const Epochs&) = delete;
  Epochs& operator=(const Epochs&) = delete;

  Snapshot snapshot() const { return Snapshot(shared_, own_seat()); }
  uint32_t generation() const { return shared_.generation; }
  // Returns early if `generation` is no longer the current one, or on wake_all.
  void wait_past(uint32_t generation, std::chrono::microseconds longest) const;
  void wake_all() const;

  // Takes the writer's role if nobody living has it.
  bool try_to_write();
  // Whether a handle of other files shares the table.
  bool has_other_sources() const;

  // For the writer.
  void advance(uint32_t depth);
  bool has_old_readers() const;
  void free_seats_of_the_dead() const;

 private:
  SharedEpochs::Seat& own_seat() const;
  SharedEpochs::Seat& take_seat() const;
  void vacate(SharedEpochs::Seat& seat, uint64_t process) const;
  void vacate_if_dead(SharedEpochs::Seat& seat) const;

  SharedEpochs& shared_;
  const uint64_t source_;
  mutable std::atomic<SharedEpochs::Seat*> seat_;
};

}  // namespace hotrow
