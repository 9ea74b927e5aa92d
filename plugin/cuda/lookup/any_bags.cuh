// Pools bags of any lengths, with or without weights and padding. pooling.cuh has the design.
//
// A group walks through its bags' keys as one stream, so short bags do not leave it waiting for a
// single row.
#pragma once

#include "cuda/lookup/pooling.cuh"

namespace hotrow {

constexpr uint32_t kKeysPerLane = 4;

struct PoolingScratch {
  // Each warp's tile. A row is null for an absent key, and kSkipped for one that is not in a bag.
  // The last group reads a few entries beyond its tile, and ignores them.
  const std::byte* rows[kKeysPerLane * kBlockThreads + 8];
  float weights[kKeysPerLane * kBlockThreads];
  // Each lane's part of a long bag's sums, followed by the total of its weights.
  float parts[kPooledValues + 1][kBlockThreads];
};
constexpr uintptr_t kSkipped = 1;

// The work of one block, for one job. Every thread of the block calls each method together.
template <int Values>
class Pooler {
 public:
  // `block` counts from the job's first.
  __device__ Pooler(const Job& job, uint32_t block, PoolingScratch& scratch)
      : job_(job),
        pooling_(job.request.pooling),
        block_(block),
        scratch_(scratch),
        reader_(job.view, job.ticket, block) {}

  __device__ void run() {
    const int32_t bags = min(int64_t{job_.bags_per_block}, pooling_.bags - first_bag());
    // A row that is wider than a group takes several passes.
    for (uint32_t base = 0; base < job_.chunks; base += lanes()) {
      chunk_ = base + lane_in_group();
      first_place_ = first_bag() * job_.out_chunks + chunk_;
      for (int32_t bag = 0; bag < bags;) {
        const int32_t next_long = find_long_bag(bag, bags);
        pool(bag, next_long);
        bag = max(next_long, bag + 1);
      }
    }
    reader_.leave();
  }

 private:
  // A group's place in its run of bags. Positions count from the first of its keys.
  struct Cursor {
    int64_t origin;
    int32_t bag, last_bag, bag_end;
    BagSum<Values> sum{};
  };

  // All other bags are counted from this one.
  __device__ int64_t first_bag() const { return int64_t{block_} * job_.bags_per_block; }
  __device__ uint32_t own_tile() const { return group() * kKeysPerLane * lanes(); }
  __device__ uint32_t lanes() const { return 1 << job_.lane_bits; }
  __device__ uint32_t lane_in_group() const { return threadIdx.x & (lanes() - 1); }
  __device__ uint32_t group() const { return threadIdx.x >> job_.lane_bits; }
  __device__ int64_t share_for_each_group(int64_t count) const {
    return (count * lanes() + kBlockThreads - 1) / kBlockThreads;
  }

  // Offsets on a GPU cannot be checked without a sync, so they are clamped to the keys.
  __device__ int64_t start_of(int32_t own) const {
    const int64_t bag = first_bag() + own;
    if (!pooling_.offsets) return bag * job_.keys_per_bag;
    return min(max(__ldg(pooling_.offsets + bag), int64_t{0}), job_.request.count);
  }

  // Returns `last` if all the bags are short.
  __device__ int32_t find_long_bag(int32_t first, int32_t last) const {
    if (!pooling_.offsets) return job_.keys_per_bag > kLongestShortBag ? first : last;
    for (; first < last; first += kWarpSize) {
      const int32_t bag = first + lane_id();
      const bool is_long = bag < last && start_of(bag + 1) - start_of(bag) > kLongestShortBag;
      if (const uint32_t found = __ballot_sync(kWholeWarp, is_long))
        return first + __ffs(found) - 1;
    }
    return last;
  }

  __device__ void begin_bag(Cursor& at) const {
    const bool has_bag = at.bag < at.last_bag;
    at.bag_end = has_bag ? min(start_of(at.bag + 1) - at.origin, int64_t{INT32_MAX}) : INT32_MAX;
  }

  // Pools the short bags from `first` to `last` or, if those are equal, the long bag `first`.
  __device__ void pool(int32_t first, int32_t last) {
    const bool is_long = first == last;
    const int32_t each = share_for_each_group(last - first);
    Cursor at;
    at.bag = min(first + static_cast<int32_t>(group()) * each, last);
    at.last_bag = min(at.bag + each, last);
    at.origin = start_of(at.bag);
    int64_t end = start_of(at.last_bag);
    if (is_long) {
      const int64_t bag_end = start_of(first + 1), part = share_for_each_group(bag_end - at.origin);
      at.origin = min(at.origin + group() * part, bag_end);
      end = min(at.origin + part, bag_end);
    }
    end = max(at.origin, min(end, count_live_keys(job_.request)));
    const int32_t count = min(end - at.origin, int64_t{INT32_MAX / 2}),
                  tile = kKeysPerLane * lanes();
    begin_bag(at);
    for (int32_t done = 0; __any_sync(kWholeWarp, done < count); done += tile) {
      find_rows(at.origin + done, count - done);
      with_storage(job_.view.format.storage, [&](auto storage) {
        add_rows<decltype(storage)::value>(at, done, min(count - done, tile));
      });
    }
    if (is_long) {
      add_up_groups(at.sum);
      at.last_bag += group() == 0;
    }
    for (; at.bag < at.last_bag; ++at.bag) write(at);
  }

  // Adds the first `count` rows of the tile, which starts at `position`.
  template <Storage S>
  __device__ void add_rows(Cursor& at, int32_t position, int32_t count) const {
    // FP32 values take twice the registers of any others.
    constexpr int kRowsInFlight = S == Storage::kFp32 || Values == 1 ? 4 : 8;
    for (int32_t next = 0; next < count; next += kRowsInFlight) {
      // A row that is not loaded adds zeros. Left undefined, it would hold its registers for good.
      RowChunk<S, Values> loaded[kRowsInFlight] = {};
      uint32_t members = 0, absent = 0;
#pragma unroll
      for (int i = 0; i < kRowsInFlight; ++i) {
        const std::byte* row = scratch_.rows[own_tile() + next + i];
        const bool is_member = next + i < count && reinterpret_cast<uintptr_t>(row) != kSkipped;
        members |= is_member << i;
        absent |= (row == nullptr) << i;
        if (is_member && row) loaded[i].load(row, min(chunk_, job_.chunks - 1), job_.view.format);
      }
#pragma unroll
      for (int i = 0; i < kRowsInFlight; ++i) {
        if (!(members >> i & 1)) continue;
#pragma unroll 1
        for (; position + next + i >= at.bag_end; ++at.bag, begin_bag(at)) write(at);
        const float weight = scratch_.weights[own_tile() + next + i];
        at.sum.total += pooling_.share(weight);
        at.sum.add(loaded[i], weight);
        if (absent >> i & 1) at.sum.common = fmaf(job_.view.default_value, weight, at.sum.common);
      }
    }
  }

  // Fills the group's tile from the `count` keys at `first`, as far as they fit.
  __device__ void find_rows(int64_t first, int32_t count) {
    const LookupRequest& request = job_.request;
    PendingKey keys[kKeysPerLane];
    __syncwarp();
#pragma unroll
    for (uint32_t i = 0; i < kKeysPerLane; ++i) {
      const int32_t at = i * lanes() + lane_in_group();
      keys[i] = PendingKey::zero();
      if (at >= count) continue;
      keys[i] = load_key(request, first + at);
      scratch_.weights[own_tile() + at] =
          pooling_.weights ? __ldg(pooling_.weights + first + at) : 1;
    }
#pragma unroll
    for (uint32_t i = 0; i < kKeysPerLane; ++i) {
      const int32_t at = i * lanes() + lane_in_group();
      scratch_.rows[own_tile() + at] = reinterpret_cast<const std::byte*>(key_of(request, keys[i]));
    }
    // The keys wait in the tile, so that the long code that finds their rows exists only once.
#pragma unroll 1
    for (int32_t at = lane_in_group(), i = 0; i < kKeysPerLane; ++i, at += lanes()) {
      if (!__any_sync(kWholeWarp, at < count)) break;
      const std::byte*& entry = scratch_.rows[own_tile() + at];
      const int64_t key = reinterpret_cast<int64_t>(entry);
      const bool is_member = at < count && pooling_.is_member(key);
      const std::byte* row = find_row(job_, reader_, first + at, key, is_member, chunk_ < lanes());
      entry = is_member ? row : reinterpret_cast<const std::byte*>(kSkipped);
    }
    __syncwarp();
  }

  // The first group gets the sums of all the groups, added in their order.
  __device__ void add_up_groups(BagSum<Values>& sum) const {
#pragma unroll
    for (int v = 0; v < Values; ++v) scratch_.parts[v][threadIdx.x] = sum.sums[v] + sum.common;
    scratch_.parts[Values][threadIdx.x] = sum.total;
    __syncthreads();
    sum = {};
    for (uint32_t from = threadIdx.x; group() == 0 && from < kBlockThreads; from += lanes()) {
#pragma unroll
      for (int v = 0; v < Values; ++v) sum.sums[v] += scratch_.parts[v][from];
      sum.total += scratch_.parts[Values][from];
    }
    __syncthreads();
  }

  // Also clears the sum, for the next bag.
  __device__ void write(Cursor& at) const {
    if (chunk_ < job_.chunks) {
      const int64_t place = first_place_ + int64_t{at.bag} * job_.out_chunks;
      at.sum.write(Output(job_.request), place, pooling_.finish(1, at.sum.total));
    }
    at.sum = {};
  }

  const Job& job_;
  const Pooling& pooling_;
  const uint32_t block_;
  PoolingScratch& scratch_;
  Reader reader_;
  uint32_t chunk_;
  int64_t first_place_;  // Where that chunk of the first bag goes in the output.
};

}  // namespace hotrow
