// Fetches a request's misses to the GPU before it is pooled, in the order of their addresses.
//
// Random reads from a host table of several GB are bound by address translation, which covers
// under 1 GB at a time. In address order, a batch's misses arrive up to five times as fast. So one
// kernel sorts them into bins by address, a second copies bin after bin into a MissBuffer, and the
// pooling kernel reads them there. A miss that finds its bin full is read from the host as usual.
//
// Invariant: a block uses fetched rows only if they are its keys' values in its own epoch.
// Why it holds: a key's value, and the host row that holds it, change only through an update of the
// cache. The cache's sequence lock is read before the misses are sorted, and again by each block
// after it has registered. If an update ran in between, the block ignores the fetched rows.
#pragma once

#include "cuda/kernels/cache_view.h"
#include "cuda/lookup/miss_buffer.h"

namespace hotrow {

struct FetchedMisses {
  // Each key's place among the rows, or kNowhere. It is null if nothing was fetched. Otherwise the
  // keys' accesses have been recorded already.
  uint32_t* slots;
  std::byte* rows;
  uint32_t* update_sequence;  // The cache's, as it was at the start.

  // Returns kNowhere unless the row of key number `position` was fetched and is still current.
  __device__ uint32_t slot_of(int64_t position, const ReaderState& readers) const {
    if (!slots) return kNowhere;
    const uint32_t slot = slots[position], earlier = *update_sequence;
    return earlier % 2 == 0 && earlier == __ldcg(&readers.update_sequence) ? slot : kNowhere;
  }
};

// Divides a buffer, which may be null, among the requests of one lookup.
class MissFetcher {
 public:
  explicit MissFetcher(const MissBuffer* buffer) : buffer_(buffer) {}

  // Fetches nothing if the request would not gain, or if the buffer has no room for it.
  FetchedMisses fetch_async(const LookupRequest& request, Stream stream);

 private:
  const MissBuffer* const buffer_;
  uint64_t used_ = 0;
};

void load_miss_kernels();

}  // namespace hotrow
