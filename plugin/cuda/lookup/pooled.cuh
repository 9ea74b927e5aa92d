// The pooled lookup. It is bound by memory latency, so its design is about keeping many rows in
// flight, whatever the lengths of the bags.
//
// A group is as many lanes as read one row with one load each. Each group takes a run of
// consecutive bags, and walks through their keys as one stream, so short bags do not leave it
// waiting for a single row. The warp first turns a tile of its groups' keys into row addresses, and
// each group then loads several rows before it adds any. A long bag is divided among all the groups
// of a block instead.
//
// A sum is repeatable: the order of its terms depends only on the bag's length and the rows' width,
// and not on the batch or on what is cached.
#pragma once

#include "cuda/kernels/row_chunk.cuh"
#include "cuda/lookup/job.cuh"
#include "cuda/lookup/request_keys.cuh"

namespace hotrow {

constexpr int kPooledValues = 8;
constexpr int64_t kLongestShortBag = 256;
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

// One lane's running sums.
template <int Values>
struct BagSum {
  float sums[Values] = {}, total = 0;
  // What every value gets alike: the biases of integer rows, and absent keys' default.
  float common = 0;

  template <Storage S>
  __device__ void add(const RowChunk<S, Values>& chunk, float weight) {
    if constexpr (is_integer(S)) {
      const float scale = chunk.scale * weight;
      common = fmaf(chunk.bias, weight, common);
#pragma unroll
      for (int v = 0; v < Values; ++v) sums[v] = fmaf(code(chunk, v), scale, sums[v]);
    } else {
#pragma unroll
      for (int v = 0; v < Values; ++v) sums[v] = fmaf(chunk[v], weight, sums[v]);
    }
  }

  // Placing a code in the mantissa of 2^23 converts it several times as fast as the GPU's own
  // instruction does.
  template <Storage S>
  static __device__ float code(const RowChunk<S, Values>& chunk, int v) {
    constexpr uint32_t kExponent = 0x4B000000;
    uint32_t word;
    if constexpr (Values == 1) {
      word = kExponent | (chunk.bits & (S == Storage::kInt4 ? 15 : 255));
    } else if constexpr (S == Storage::kInt8) {
      word = __byte_perm(v < 4 ? chunk.bits.x : chunk.bits.y, kExponent, 0x7440 + v % 4);
    } else {
      word = __byte_perm(chunk.bits >> v % 2 * 4 & 0x0F0F0F0F, kExponent, 0x7440 + v / 2);
    }
    return __uint_as_float(word) - __uint_as_float(kExponent);
  }
};

// The work of one block, for one job. Every thread of the block calls each method together.
template <int Values>
class Pooler {
 public:
  __device__ Pooler(const Job& job, PoolingScratch& scratch)
      : job_(job), pooling_(job.request.pooling), scratch_(scratch), reader_(job.enter()) {}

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
  __device__ int64_t first_bag() const {
    return int64_t{blockIdx.x - job_.first_block} * job_.bags_per_block;
  }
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
      const bool has_every_row = find_rows(at.origin + done, count - done);
      with_storage(job_.view.format.storage, [&](auto storage) {
        constexpr Storage S = decltype(storage)::value;
        if (Values > 1 && job_.has_plain_bags && has_every_row) {
          add_plain_rows<S>(at, done, min(count - done, tile));
        } else {
          add_rows<S>(at, done, min(count - done, tile));
        }
      });
    }
    if (is_long) {
      add_up_groups(at.sum);
      at.last_bag += group() == 0;
    }
    for (; at.bag < at.last_bag; ++at.bag) write(at);
  }

  // The same as add_rows, to the bit, for the commonest case. It takes half as many instructions.
  template <Storage S>
  __device__ void add_plain_rows(Cursor& at, int32_t position, int32_t count) const {
    constexpr int kRowsInFlight = S == Storage::kFp32 ? 4 : 8;
    const int32_t length = job_.keys_per_bag;
    const float factor = pooling_.finish(1, length);
    const uint32_t chunk = min(chunk_, job_.chunks - 1);
    const RowFormat format = job_.view.format;
    const std::byte* const* rows = scratch_.rows + own_tile();
    for (int32_t next = 0; next < count; next += kRowsInFlight) {
      RowChunk<S, Values> loaded[kRowsInFlight];
#pragma unroll
      for (int i = 0; i < kRowsInFlight; ++i) {
        loaded[i].load(rows[min(next + i, count - 1)], chunk, format);
      }
#pragma unroll
      for (int i = 0; i < kRowsInFlight; ++i) {
        // Leaving the loop here would let the compiler delay the loads until they are needed.
        const bool is_member = next + i < count;
        if (is_member && position + next + i == at.bag_end) {
          write(at, factor);
          ++at.bag;
          at.bag_end += length;
        }
        if (is_member) {
          at.sum.total += 1;
          at.sum.add(loaded[i], 1);
        }
      }
    }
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

  // Fills the group's tile from the `count` keys at `first`, as far as they fit. Returns whether
  // all of the warp's keys have a row.
  __device__ bool find_rows(int64_t first, int32_t count) {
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
    bool lacks_row = false;
    // The keys wait in the tile, so that the long code that finds their rows exists only once.
#pragma unroll 1
    for (int32_t at = lane_in_group(), i = 0; i < kKeysPerLane; ++i, at += lanes()) {
      if (!__any_sync(kWholeWarp, at < count)) break;
      const std::byte*& entry = scratch_.rows[own_tile() + at];
      const int64_t key = reinterpret_cast<int64_t>(entry);
      const bool is_member = at < count && pooling_.is_member(key);
      const std::byte* row = reader_.find_for_each_lane(key, is_member, chunk_ < lanes());
      entry = is_member ? row : reinterpret_cast<const std::byte*>(kSkipped);
      lacks_row |= at < count && !row;
    }
    __syncwarp();
    return !__any_sync(kWholeWarp, lacks_row);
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

  __device__ void write(Cursor& at) const {
    const bool is_sum = pooling_.combiner == Combiner::kSum;
    write(at, is_sum ? 1 : pooling_.finish(1, at.sum.total));
  }

  // Also clears the sum, for the next bag.
  __device__ void write(Cursor& at, float factor) const {
    BagSum<Values>& sum = at.sum;
    const LookupRequest& request = job_.request;
#pragma unroll
    for (int v = 0; v < Values; ++v) sum.sums[v] = (sum.sums[v] + sum.common) * factor;
    if (chunk_ < job_.chunks) {
      const int64_t place = first_place_ + int64_t{at.bag} * job_.out_chunks;
      store_chunk(request.out, request.out_is_fp16, place, sum.sums);
    }
    sum = {};
  }

  const Job& job_;
  const Pooling& pooling_;
  PoolingScratch& scratch_;
  Reader reader_;
  uint32_t chunk_;
  int64_t first_place_;  // Where that chunk of the first bag goes in the output.
};

}  // namespace hotrow
