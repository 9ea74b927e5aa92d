// Lookups in a tiered table, whose rows may be in a store that only the CPU can reach.
//
// A first kernel gathers the rows that the GPU or the host has, and the CPU fetches the others. The
// usual kernels then run on the gathered rows as if they were a small table keyed by position, so
// they need no code for tiers.
#pragma once

#include <functional>
#include <mutex>

#include "cuda/lookup/lookup.h"

namespace hotrow {

class TieredLookup {
 public:
  // Receives the gathered rows, and the request with its keys replaced by those rows' numbers.
  using Launch = std::function<void(const CacheView&, const LookupRequest&)>;

  explicit TieredLookup(const Cache& cache);
  ~TieredLookup();

  // Returns when the launched work is done. Several threads may call it at once.
  void gather(const LookupRequest& request, Stream stream, const Launch& launch);
  // The number of keys that have been fetched from a store.
  uint64_t fetched() const { return fetched_; }

 private:
  class Scratch;

  std::unique_ptr<Scratch> take_scratch(uint64_t keys);
  void fetch_the_rest(Scratch& scratch, uint64_t count, uint64_t cached_version);

  const Cache& cache_;
  std::atomic<uint64_t> fetched_{0};
  std::mutex mutex_;
  std::vector<std::unique_ptr<Scratch>> idle_;
};

}  // namespace hotrow
