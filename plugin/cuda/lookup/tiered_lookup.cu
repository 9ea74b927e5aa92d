#include <cstring>
#include <numeric>
#include <optional>

#include "core/lookup/read_transaction.h"
#include "cuda/kernels/maintenance.cuh"
#include "cuda/lookup/request_keys.cuh"
#include "cuda/lookup/tiered_lookup.h"

namespace hotrow {
namespace {

// Special values in place of a gathered row's number.
constexpr int32_t kPadding = -1, kAbsent = -2, kToFetch = -3;
constexpr uint32_t kWarpsPerBlock = 4;
constexpr uint64_t kFewestKeys = 1024, kMostKeys = 1 << 29;
// The host tier learns of GPU hits from a sample of each call's keys.
constexpr uint64_t kSampledKeys = 1024;

// Key i's row goes to rows[i]. `keys` and `numbers` are in pinned memory.
__global__ void gather_held(const CacheView view, const LookupRequest request,
                            const LaunchTicket ticket, std::byte* rows, int64_t* keys,
                            int32_t* numbers) {
  const int64_t first = thread_id() / kWarpSize * kKeysPerWarp;
  if (first >= request.count) return;
  const int64_t position = first + quad_id();
  const int64_t key = key_of(request, load_key(request, min(position, request.count - 1)));
  const bool is_member = request.pooling.is_member(key);
  const bool wanted = is_member && position < count_live_keys(request);
  Reader reader(view, ticket, blockIdx.x);
  const Probe probe = reader.start(key);
  const std::byte* own_row = reader.finish(probe, wanted);
  if (position < request.count && lane_in_quad() == 0) {
    keys[position] = probe.key;
    numbers[position] = own_row ? position : wanted ? kToFetch : is_member ? kAbsent : kPadding;
  }
  for (uint32_t quad = 0; quad < kKeysPerWarp; ++quad) {
    const std::byte* row = row_of_quad(own_row, quad);
    if (row) copy_row(row, rows + (first + quad) * view.row_bytes, view.row_bytes);
  }
  reader.leave();
}

std::vector<int64_t> numbers_below(uint64_t count) {
  std::vector<int64_t> numbers(count);
  std::iota(numbers.begin(), numbers.end(), 0);
  return numbers;
}

}  // namespace

// The buffers of one call. Row numbers below `room` are rows that the GPU gathered, and the next
// `room` numbers are rows that the CPU fetched.
class TieredLookup::Scratch {
 public:
  Scratch(const Cache& cache, uint64_t keys)
      : room(keys),
        view(cache.view()),
        on_gpu_(cache.device(),
                sizeof(ReaderState) + room * view.row_bytes +
                    buckets_for(2 * room) * kBucketEntries * sizeof(IndexEntry),
                "Use a smaller batch") {
    void* pinned;
    check(cudaMallocHost(&pinned, room * (view.row_bytes + sizeof(int64_t) + sizeof(int32_t))),
          "allocating pinned memory");
    on_host_.reset(pinned);
    fetched_rows = static_cast<std::byte*>(pinned);
    this->keys = reinterpret_cast<int64_t*>(fetched_rows + room * view.row_bytes);
    numbers = reinterpret_cast<int32_t*>(this->keys + room);

    const LocalIndex index(numbers_below(2 * room));
    view.readers = reinterpret_cast<ReaderState*>(on_gpu_.data());
    view.slots = on_gpu_.data() + sizeof(ReaderState);
    view.index = index.view();
    view.index.entries = reinterpret_cast<IndexEntry*>(view.slots + room * view.row_bytes);
    view.host_rows = fetched_rows;
    view.capacity = view.first_warm = view.first_host = room;
    view.index_is_partial = view.counts_accesses = view.keys_are_32_bit = false;
    copy_to_gpu(view.readers, std::make_unique<ReaderState>().get(), sizeof(ReaderState));
    copy_to_gpu(view.index.entries, index.view().entries, view.index.size() * sizeof(IndexEntry));
  }

  const uint64_t room;
  CacheView view;
  std::byte* fetched_rows;
  int64_t* keys;
  int32_t* numbers;

 private:
  const DeviceBuffer on_gpu_;
  std::unique_ptr<void, cudaError_t (*)(void*)> on_host_{nullptr, cudaFreeHost};
};

TieredLookup::TieredLookup(const Cache& cache) : cache_(cache) { load_kernels(gather_held); }

TieredLookup::~TieredLookup() = default;

std::unique_ptr<TieredLookup::Scratch> TieredLookup::take_scratch(uint64_t keys) {
  if (keys > kMostKeys) {
    fail("found ", keys, " keys for a tiered table, expected at most ", kMostKeys);
  }
  std::unique_ptr<Scratch> scratch;
  if (const std::lock_guard lock(mutex_); !idle_.empty()) {
    scratch = std::move(idle_.back());
    idle_.pop_back();
  }
  if (scratch && scratch->room >= keys) return scratch;
  scratch.reset();
  uint64_t room = kFewestKeys;
  while (room < keys) room *= 2;
  return std::make_unique<Scratch>(cache_, room);
}

void TieredLookup::gather(const LookupRequest& request, Stream stream, const Launch& launch) {
  cudaStreamCaptureStatus capture;
  check(cudaStreamIsCapturing(stream, &capture), "inspecting a stream");
  if (capture != cudaStreamCaptureStatusNone) {
    fail("table '", cache_.config().name, "' is in Redis or RocksDB, so its lookups cannot be ",
         "captured in a CUDA graph; turn graph capture off");
  }
  const BackgroundScope scope(cache_.device());
  const auto give_back = [this](Scratch* scratch) {
    const std::lock_guard lock(mutex_);
    idle_.emplace_back(scratch);
  };
  const std::unique_ptr<Scratch, decltype(give_back)> scratch(take_scratch(request.count).release(),
                                                              give_back);
  if (const uint64_t warps = (request.count + kKeysPerWarp - 1) / kKeysPerWarp; warps > 0) {
    const uint64_t cached_version = cache_.version();
    const LaunchTicket ticket = LaunchTicket::next(warps, kWarpsPerBlock);
    gather_held<<<ticket.blocks, kWarpsPerBlock * kWarpSize, 0, stream>>>(
        cache_.view(), request, ticket, scratch->view.slots, scratch->keys, scratch->numbers);
    check(cudaGetLastError(), "launching a lookup");
    synchronize(stream);
    fetch_the_rest(*scratch, request.count, cached_version);
  }
  LookupRequest by_number = request;
  by_number.keys = scratch->numbers;
  by_number.keys_are_int64 = false;
  by_number.key_stride = 1;
  by_number.negative_offset = 0;
  by_number.pooling.padding_key = kPadding;
  launch(scratch->view, by_number);
  synchronize(stream);
}

// While an update is being applied, the store is a version ahead of the cache. Its rows must not be
// mixed with gathered ones, so the whole lookup is then answered from the store.
void TieredLookup::fetch_the_rest(Scratch& scratch, uint64_t count, uint64_t cached_version) {
  const HostTable& table = cache_.table();
  std::vector<int64_t> sample;
  for (uint64_t i = 0; i < count; i += count / kSampledKeys + 1) {
    if (scratch.numbers[i] >= 0) sample.push_back(scratch.keys[i]);
  }
  table.note_uses(sample);

  std::vector<uint64_t> positions;
  std::optional<FetchedRows> from_store;
  const auto fetch = [&](bool with_gathered) {
    positions.clear();
    std::vector<int64_t> keys;
    for (uint64_t i = 0; i < count; ++i) {
      if (scratch.numbers[i] != kToFetch && !(with_gathered && scratch.numbers[i] >= 0)) continue;
      positions.push_back(i);
      keys.push_back(scratch.keys[i]);
    }
    from_store.reset();
    if (!keys.empty()) from_store.emplace(table.fetch(keys));
  };
  const bool is_behind = table.newest_fetched() > cached_version;
  fetch(is_behind);
  if (!is_behind && from_store && from_store->version() != cached_version) fetch(true);
  // Without the store, the rows are of some version from the cache's earlier one to the table's.
  ReadTransaction::note_version(table, from_store ? from_store->version() : cached_version);
  if (!from_store) ReadTransaction::note_version(table, table.version());

  const uint64_t row_bytes = scratch.view.row_bytes;
  uint64_t found = 0, missed = 0;
  for (uint64_t n = 0; n < positions.size(); ++n) {
    const std::byte* row = from_store->rows[n];
    int32_t& number = scratch.numbers[positions[n]];
    missed += row && number == kToFetch;
    number = row ? static_cast<int32_t>(scratch.room + found) : kAbsent;
    if (row) std::memcpy(scratch.fetched_rows + found++ * row_bytes, row, row_bytes);
  }
  fetched_ += missed;
}

}  // namespace hotrow
