// Lookups in a tiered table, whose rows may be in a store that only the CPU can reach.
//
// A first kernel gathers the rows that the GPU or the host has, and the CPU fetches the others. The
// usual kernels then run on the gathered rows as on a small table whose keys are their numbers, so
// they need no code for tiers.
#pragma once

#include <functional>
#include <mutex>

#include "cuda/kernels/lookup.h"

namespace hotrow {

class Outside {
 public:
  // Takes the gathered rows, and the request with their numbers for its keys.
  using Launch = std::function<void(const CacheView&, const LookupRequest&)>;

  explicit Outside(const Cache& cache);
  ~Outside();

  // Returns when the launched work is done. Threads may call it at once.
  void gather(const LookupRequest& request, Stream stream, const Launch& launch);
  // Keys that a store has answered.
  uint64_t fetched() const { return fetched_; }

 private:
  class Scratch;

  std::unique_ptr<Scratch> take_scratch(uint64_t keys);
  void fetch_the_rest(Scratch& scratch, uint64_t count);

  const Cache& cache_;
  std::atomic<uint64_t> fetched_{0};
  std::mutex mutex_;
  std::vector<std::unique_ptr<Scratch>> idle_;
};

}  // namespace hotrow
