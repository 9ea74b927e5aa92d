#include <algorithm>

#include "cuda/kernels/maintenance.cuh"
#include "cuda/lookup/fetched_misses.cuh"
#include "cuda/lookup/request_keys.cuh"

namespace hotrow {
namespace {

// The misses of a smaller request lie too far apart to share translations.
constexpr int64_t kFewestKeys = 1 << 15;
// The bins have room for half of a request's keys, within this many bytes of rows.
constexpr uint64_t kMostRowBytes = 512 << 20;
constexpr uint32_t kSlotsPerBin = 128;
// More rows in flight would only spread the reads over more pages.
constexpr uint32_t kCopyingBlocks = 32, kCopyingWarps = 32;
// The buffer is only an aid, so it leaves most of the free memory to what the model needs.
constexpr uint64_t kFreeBytesPerByte = 4;
constexpr uint64_t kArrayAlignment = 256;

// Each bin takes the misses in one range of the host's rows.
struct MissBins {
  uint32_t count;
  uint64_t host_bytes, bytes_per_bin;
  uint32_t* sizes;            // These go on counting once a bin is full.
  const std::byte** sources;  // For each slot, the row that it is to get.
  FetchedMisses fetched;
  uint64_t bytes;  // The memory that all these arrays take.
};

uint64_t host_bytes_of(const Cache& cache) {
  return cache.table().shape().row_room() * cache.view().row_bytes;
}

MissBins lay_out_bins(const LookupRequest& request, std::byte* start) {
  const uint64_t row_bytes = request.cache->view().row_bytes;
  MissBins bins{};
  bins.count = std::min<uint64_t>(request.count / 2, kMostRowBytes / row_bytes) / kSlotsPerBin;
  bins.host_bytes = host_bytes_of(*request.cache);
  bins.bytes_per_bin = bins.host_bytes / bins.count + 1;
  const auto take = [&](auto*& array, uint64_t count) {
    const uintptr_t address = reinterpret_cast<uintptr_t>(start) + bins.bytes;
    array = reinterpret_cast<std::remove_reference_t<decltype(array)>>(address);
    bins.bytes += (count * sizeof(*array) + kArrayAlignment - 1) & ~(kArrayAlignment - 1);
  };
  take(bins.sizes, bins.count);
  take(bins.sources, bins.count * kSlotsPerBin);
  take(bins.fetched.slots, request.count);
  take(bins.fetched.rows, bins.count * kSlotsPerBin * row_bytes);
  take(bins.fetched.update_sequence, 1);
  return bins;
}

__global__ void clear_bins(const MissBins bins, const ReaderState* readers) {
  if (thread_id() < bins.count) bins.sizes[thread_id()] = 0;
  if (thread_id() == 0) *bins.fetched.update_sequence = __ldcg(&readers->update_sequence);
}

// Offsets need not cover all the keys, as when the values of a batch are padded.
__device__ bool is_in_a_bag(const LookupRequest& request, int64_t position) {
  const int64_t* offsets = request.pooling.offsets;
  return position < count_live_keys(request) &&
         (!offsets || (offsets[0] <= position && position < offsets[request.pooling.bags]));
}

// Each thread takes one key.
__global__ void sort_misses(const MissBins bins, const __grid_constant__ CacheView view,
                            const LookupRequest request,
                            const __grid_constant__ LaunchTicket ticket) {
  const int64_t position = thread_id();
  if (position - lane_id() >= request.count) return;
  const PendingKey pending = load_key(request, min(position, request.count - 1));
  Reader reader(view, ticket, blockIdx.x);
  const int64_t key = key_of(request, pending);
  const bool wanted = is_in_a_bag(request, position) && request.pooling.is_member(key);
  const std::byte* row = reader.find_for_each_lane(key, wanted, true);
  reader.leave();

  const uint64_t offset =
      reinterpret_cast<uintptr_t>(row) - reinterpret_cast<uintptr_t>(view.host_rows);
  uint32_t slot = kNowhere;
  if (offset < bins.host_bytes) {
    const uint32_t bin = offset / bins.bytes_per_bin, rank = atomicAdd(bins.sizes + bin, 1);
    if (rank < kSlotsPerBin) {
      slot = bin * kSlotsPerBin + rank;
      bins.sources[slot] = row;
    }
  }
  if (position < request.count) bins.fetched.slots[position] = slot;
}

// Each block takes a run of consecutive bins, and each of its warps copies one row at a time.
__global__ void __launch_bounds__(kCopyingWarps* kWarpSize)
    copy_misses(const MissBins bins, uint32_t row_bytes) {
  const uint32_t last = bins.count * (blockIdx.x + 1) / gridDim.x;
  for (uint32_t bin = bins.count * blockIdx.x / gridDim.x; bin < last; ++bin) {
    const uint32_t size = min(bins.sizes[bin], kSlotsPerBin);
    for (uint32_t rank = threadIdx.x / kWarpSize; rank < size; rank += kCopyingWarps) {
      const uint64_t slot = bin * kSlotsPerBin + rank;
      copy_row(bins.sources[slot], bins.fetched.rows + slot * row_bytes, row_bytes);
    }
  }
}

}  // namespace

uint64_t MissBuffer::bytes_for(const LookupRequest& request) const {
  if (request.pooling.combiner == Combiner::kNone || request.count < kFewestKeys) return 0;
  const Cache& cache = *request.cache;
  const uint64_t on_gpus =
      cache.view().capacity + cache.view().first_host - cache.view().first_warm;
  const bool misses = on_gpus < cache.table().shape().rows && !cache.is_tiered();
  if (!misses || host_bytes_of(cache) < smallest_table_bytes_) return 0;
  return lay_out_bins(request, nullptr).bytes;
}

void MissBuffer::reserve(const LookupRequest* requests, size_t count) {
  uint64_t wanted = 0;
  for (size_t i = 0; i < count; ++i) wanted += bytes_for(requests[i]);
  if (wanted <= most_wanted_) return;
  // Doubling bounds the memory of the outgrown buffers.
  most_wanted_ = std::max(wanted, 2 * most_wanted_);
  const int device = requests->cache->device();
  if (most_wanted_ * kFreeBytesPerByte > free_gpu_bytes(device)) return;
  buffers_.push_back(std::make_unique<DeviceBuffer>(device, most_wanted_, "Use a smaller batch"));
}

FetchedMisses MissFetcher::fetch_async(const LookupRequest& request, Stream stream) {
  const uint64_t bytes = buffer_ ? buffer_->bytes_for(request) : 0;
  if (bytes == 0 || used_ + bytes > buffer_->bytes()) return {};
  const MissBins bins = lay_out_bins(request, buffer_->data() + used_);
  used_ += bytes;

  const CacheView& view = request.cache->view();
  const auto ticket =
      LaunchTicket::next((request.count + kWarpSize - 1) / kWarpSize, kThreads / kWarpSize);
  clear_bins<<<(bins.count + kThreads - 1) / kThreads, kThreads, 0, stream>>>(bins, view.readers);
  sort_misses<<<ticket.blocks, kThreads, 0, stream>>>(bins, view, request, ticket);
  copy_misses<<<kCopyingBlocks, kCopyingWarps * kWarpSize, 0, stream>>>(bins, view.row_bytes);
  check(cudaGetLastError(), "launching a lookup");
  return bins.fetched;
}

void load_miss_kernels() { load_kernels(clear_bins, sort_misses, copy_misses); }

}  // namespace hotrow
