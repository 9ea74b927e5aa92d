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
  int32_t lanes, lane, first_in_tiles;
  int64_t first_bag, first_key;
  int32_t keys;

  __device__ Run(const Job& job, uint32_t block) {
    // The compiler would keep what follows from these in registers, and spill them. Hiding their
    // values makes it compute each Run afresh.
    uint32_t thread = threadIdx.x;
    asm volatile("" : "+r"(block), "+r"(thread));
    lanes = 1 << job.lane_bits;
    lane = thread & (lanes - 1);
    first_in_tiles = (thread - lane) * kTileKeysPerLane;
    const int32_t bags = job.bags_per_block * lanes / kBlockThreads;
    first_bag = int64_t{block} * job.bags_per_block + (thread >> job.lane_bits) * bags;
    first_key = first_bag * job.keys_per_bag;
    keys = max(min(job.request.pooling.bags - first_bag, int64_t{bags}), int64_t{0}) *
           job.keys_per_bag;
  }

  __device__ int32_t tile_size() const { return kTileKeysPerLane * lanes; }
  __device__ const std::byte** tile() const {
    __shared__ const std::byte* tiles[kTileKeysPerLane * kBlockThreads];
    return tiles + first_in_tiles;
  }
};

// A lane's share of the keys of the tile that starts after the run's first `done`.
struct TileKeys {
  PendingKey keys[kTileKeysPerLane];

  __device__ TileKeys(const LookupRequest& request, const Run& run, int32_t done) {
    int64_t at = (run.first_key + done + run.lane) * request.key_stride;
    const int64_t step = run.lanes * request.key_stride;
#pragma unroll
    for (int i = 0; i < kTileKeysPerLane; ++i, at += step) {
      const bool exists = i * run.lanes < run.keys - done - run.lane;
      keys[i] = exists ? PendingKey(request.keys, request.keys_are_int64, at) : PendingKey::zero();
    }
  }
};

// Returns whether all of the warp's keys have a row.
__device__ bool fill_tile(const Job& job, Reader& reader, const Run& run, int32_t done,
                          const TileKeys& given) {
  const std::byte** tile = run.tile();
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

// Adds up the rows of the tile that starts after the run's first `done` keys. They are one stream,
// so short bags do not leave the group waiting for a single row.
template <Storage S>
__device__ void pool_tile(const Job& job, const Run& run, int32_t done, bool has_every_row) {
  using Chunk = RowChunk<S, kPooledValues>;
  using Sum = BagSum<kPooledValues>;
  // A bag that goes on in the next tile waits here, since finding rows needs the registers.
  __shared__ float waiting[kBlockThreads][sizeof(Sum) / sizeof(float)];
  Sum& unfinished = reinterpret_cast<Sum&>(waiting[threadIdx.x]);

  const std::byte* const* rows = run.tile();
  const Output out(job.request);
  const RowFormat format = job.view.format;
  const uint32_t chunk = min(run.lane, job.chunks - 1);
  const int32_t length = job.keys_per_bag, whole_bags = done > 0 ? done / length : 0;
  int64_t place = (run.first_bag + whole_bags) * job.out_chunks + chunk;
  int32_t left_in_bag = (whole_bags + 1) * length - done;
  int32_t left = min(run.keys - done, run.tile_size());
  Sum sum = done > 0 ? unfinished : Sum();
  const auto end_row = [&] {
    if (--left_in_bag > 0) return;
    // Lanes beyond the row's end repeat its last chunk, and so write the same values.
    sum.write(out, place, job.equal_bags_factor);
    sum = {};
    place += job.out_chunks;
    left_in_bag = length;
  };

  // FP32 values take twice the registers of any others.
  constexpr int kInFlight = S == Storage::kFp32 ? 4 : 8;
  constexpr int kFewInFlight = S == Storage::kFp32 ? 3 : 4;
  // This loop needs no test before each load. The next takes what is left, and absent keys.
#pragma unroll 1
  for (; has_every_row && left >= kInFlight; rows += kInFlight, left -= kInFlight) {
    Chunk loaded[kInFlight];
#pragma unroll
    for (int i = 0; i < kInFlight; ++i) loaded[i].load(rows[i], chunk, format);
    // Without a barrier, the compiler saves registers by delaying loads until they are needed.
    __syncwarp(__activemask());
    if (left_in_bag > kInFlight) {
#pragma unroll
      for (int i = 0; i < kInFlight; ++i) sum.add(loaded[i], 1);
      left_in_bag -= kInFlight;
      continue;
    }
#pragma unroll
    for (int i = 0; i < kInFlight; ++i) {
      sum.add(loaded[i], 1);
      end_row();
    }
  }
#pragma unroll 1
  for (; left > 0; rows += kFewInFlight, left -= kFewInFlight) {
    Chunk loaded[kFewInFlight] = {};  // A row that is not loaded adds zeros.
#pragma unroll
    for (int i = 0; i < kFewInFlight; ++i) {
      if (i < left && rows[i]) loaded[i].load(rows[i], chunk, format);
    }
#pragma unroll
    for (int i = 0; i < kFewInFlight && i < left; ++i) {
      sum.add(loaded[i], 1);
      if (!rows[i]) sum.common += job.view.default_value;
      end_row();
    }
  }
  unfinished = sum;
}

template <Storage S, int MaxJobs>
__global__ void __launch_bounds__(kBlockThreads, 8)
    equal_bags_kernel(const __grid_constant__ Jobs<MaxJobs> jobs) {
  uint32_t block = block_from_either_end();
  const Job& job = jobs.find(block);
  Run run(job, block);
  TileKeys keys(job.request, run, 0);  // Their loads overlap the reader's registration.
  Reader reader(job.view, job.ticket, block);
  for (int32_t done = 0;;) {
    const bool has_every_row = fill_tile(job, reader, run, done, keys);
    pool_tile<S>(job, Run(job, block), done, has_every_row);
    run = Run(job, block);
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
