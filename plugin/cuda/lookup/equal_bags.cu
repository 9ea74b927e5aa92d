// Pools short bags of one length that have neither weights nor padding. pooling.cuh has the design.
//
// This kernel does far less than the general one, and is compiled for each storage. So it needs
// only two thirds of the registers, and more warps have their rows in flight.
#include "cuda/base/runtime.h"
#include "cuda/lookup/equal_bags.cuh"
#include "cuda/lookup/pooling.cuh"

namespace hotrow {
namespace {

constexpr int kTileKeysPerLane = 8;

// One group's run of bags.
struct Run {
  int32_t lanes, lane;
  int64_t first_bag, first_key;
  int32_t keys;

  __device__ Run(const Job& job, uint32_t block)
      : lanes(1 << job.lane_bits), lane(threadIdx.x & (lanes - 1)) {
    const int32_t bags = job.bags_per_block * lanes / kBlockThreads;
    first_bag = int64_t{block} * job.bags_per_block + (threadIdx.x >> job.lane_bits) * bags;
    first_key = first_bag * job.keys_per_bag;
    keys = max(min(job.request.pooling.bags - first_bag, int64_t{bags}), int64_t{0}) *
           job.keys_per_bag;
  }

  __device__ int32_t tile_size() const { return kTileKeysPerLane * lanes; }
};

// A lane's share of the keys of the tile that starts after the run's first `done`.
struct TileKeys {
  PendingKey keys[kTileKeysPerLane];

  __device__ TileKeys(const LookupRequest& request, const Run& run, int32_t done) {
#pragma unroll
    for (int i = 0; i < kTileKeysPerLane; ++i) {
      const int32_t at = done + i * run.lanes + run.lane;
      keys[i] = at < run.keys ? load_key(request, run.first_key + at) : PendingKey::zero();
    }
  }
};

// Returns whether all of the warp's keys have a row.
__device__ bool fill_tile(const Job& job, Reader& reader, const Run& run, int32_t done,
                          const TileKeys& given, const std::byte** tile) {
  __syncwarp();
  // The keys wait in the tile, so that the long code that finds their rows exists only once.
#pragma unroll
  for (int i = 0; i < kTileKeysPerLane; ++i) {
    const int64_t key = key_of(job.request, given.keys[i]);
    tile[i * run.lanes + run.lane] = reinterpret_cast<const std::byte*>(key);
  }
  const int32_t count = min(run.keys - done, run.tile_size());
  bool lacks_row = false;
#pragma unroll 1
  for (int32_t at = run.lane; __any_sync(kWholeWarp, at < count); at += run.lanes) {
    const int64_t position = run.first_key + done + at;
    const bool wanted = at < count && position < count_live_keys(job.request);
    tile[at] = find_row(job, reader, position, reinterpret_cast<int64_t>(tile[at]), wanted, true);
    lacks_row |= at < count && !tile[at];
  }
  __syncwarp();
  return !__any_sync(kWholeWarp, lacks_row);
}

template <Storage S>
__device__ void add_rows(BagSum<kPooledValues>& sum, const CacheView& view, uint32_t chunk,
                         const std::byte* const* rows, int32_t count, bool has_every_row) {
  using Chunk = RowChunk<S, kPooledValues>;
  // FP32 values take twice the registers of any others.
  constexpr int kInFlight = S == Storage::kFp32 ? 4 : 8, kFewInFlight = S == Storage::kFp32 ? 3 : 4;
  const RowFormat format = view.format;
  // This loop needs no test for each row, and gives the same bits as the next.
#pragma unroll 1
  for (; has_every_row && count >= kInFlight; rows += kInFlight, count -= kInFlight) {
    Chunk loaded[kInFlight];
#pragma unroll
    for (int i = 0; i < kInFlight; ++i) loaded[i].load(rows[i], chunk, format);
    // Without a barrier, the compiler saves registers by delaying loads until they are needed.
    __syncwarp(__activemask());
#pragma unroll
    for (int i = 0; i < kInFlight; ++i) sum.add(loaded[i], 1);
  }
#pragma unroll 1
  for (; count > 0; rows += kFewInFlight, count -= kFewInFlight) {
    Chunk loaded[kFewInFlight] = {};
#pragma unroll
    for (int i = 0; i < kFewInFlight; ++i) {
      if (i < count && rows[i]) loaded[i].load(rows[i], chunk, format);
    }
#pragma unroll
    for (int i = 0; i < kFewInFlight && i < count; ++i) {
      sum.add(loaded[i], 1);
      if (!rows[i]) sum.common += view.default_value;
    }
  }
}

template <Storage S>
__device__ void pool_tile(const Job& job, uint32_t block, int32_t done,
                          const std::byte* const* tile, bool has_every_row) {
  // A bag that goes on in the next tile waits here, since finding rows needs all the registers.
  __shared__ struct {
    float values[sizeof(BagSum<kPooledValues>) / sizeof(float)];
  } waiting[kBlockThreads];
  auto& unfinished = reinterpret_cast<BagSum<kPooledValues>&>(waiting[threadIdx.x]);
  const Run run(job, block);
  const uint32_t chunk = min(run.lane, job.chunks - 1);
  const int32_t length = job.keys_per_bag, count = min(run.keys - done, run.tile_size());
  const int32_t whole_bags = done > 0 ? done / length : 0;
  int64_t place = (run.first_bag + whole_bags) * job.out_chunks + chunk;
  for (int32_t first = whole_bags * length - done; max(first, 0) < count; first += length) {
    BagSum<kPooledValues> sum;
    if (first < 0) sum = unfinished;
    const int32_t begin = max(first, 0), end = min(first + length, count);
    add_rows<S>(sum, job.view, chunk, tile + begin, end - begin, has_every_row);
    if (end < first + length) {
      unfinished = sum;
    } else if (chunk == run.lane) {
      sum.write(job.request, place, job.equal_bags_factor);
    }
    place += job.out_chunks;
  }
}

template <Storage S, int MaxJobs>
__global__ void __launch_bounds__(kBlockThreads, 8)
    equal_bags_kernel(const __grid_constant__ Jobs<MaxJobs> jobs) {
  __shared__ const std::byte* tiles[kTileKeysPerLane * kBlockThreads];
  uint32_t block = block_from_either_end();
  const Job& job = jobs.find(block);
  const Run run(job, block);
  TileKeys keys(job.request, run, 0);  // Their loads overlap the reader's registration.
  Reader reader(job.view, job.ticket, block);

  const std::byte** tile = tiles + (threadIdx.x - run.lane) * kTileKeysPerLane;
  for (int32_t done = 0;;) {
    const bool has_every_row = fill_tile(job, reader, run, done, keys, tile);
    pool_tile<S>(job, block, done, tile, has_every_row);
    done += run.tile_size();
    if (!__any_sync(kWholeWarp, done < run.keys)) break;
    keys = TileKeys(job.request, run, done);
  }
  reader.leave();
}

}  // namespace

bool has_equal_bags(const Job& job) {
  const Pooling& pooling = job.request.pooling;
  const bool is_plain = !pooling.offsets && !pooling.weights && !pooling.has_padding;
  const bool is_short = 0 < job.keys_per_bag && job.keys_per_bag <= kLongestShortBag;
  return pooling.combiner != Combiner::kNone && is_plain && is_short && job.vectorised &&
         job.chunks <= kWarpSize;
}

template <int MaxJobs>
Kernel<MaxJobs> equal_bags_kernel_for(Storage storage) {
  Kernel<MaxJobs> kernel = nullptr;
  with_storage(storage, [&](auto s) { kernel = equal_bags_kernel<decltype(s)::value, MaxJobs>; });
  return kernel;
}

template Kernel<kFewJobs> equal_bags_kernel_for(Storage);
template Kernel<kManyJobs> equal_bags_kernel_for(Storage);

}  // namespace hotrow
