#include "cuda/cache.h"

#include <cstdlib>
#include <map>

#include "core/hot_keys.h"
#include "core/shared_pool.h"
#include "cuda/admission.h"
#include "cuda/lookup.h"
#include "cuda/runtime.h"

namespace hotrow {

// Keeps a table's segment pinned, once for all GPUs. The count and the CUDA call change under one
// lock, so a new cache cannot pin a table while the last old one is still unpinning it.
class PinnedTable {
 public:
  explicit PinnedTable(const Segment& segment) : host_(segment.data()) {
    const std::lock_guard lock(pins().mutex);
    if (pins().users[host_] == 0) {
      const cudaError_t status = cudaHostRegister(
          host_, segment.bytes(), cudaHostRegisterPortable | cudaHostRegisterMapped);
      if (status != cudaSuccess) {
        cudaGetLastError();
        fail("cannot pin ", segment.bytes(), " bytes of host memory: ", cudaGetErrorString(status),
             ". Raise the locked-memory limit (ulimit -l; in Docker, --ulimit memlock=-1), or "
             "choose a smaller format in embedding_storage_per_table");
      }
    }
    ++pins().users[host_];
  }

  ~PinnedTable() {
    const std::lock_guard lock(pins().mutex);
    if (--pins().users[host_] > 0) return;
    pins().users.erase(host_);
    cudaHostUnregister(host_);
  }

  template <typename T>
  static T* on_device(T* host) {
    void* address;
    check(cudaHostGetDevicePointer(&address, host, 0), "mapping the host table");
    return static_cast<T*>(address);
  }

 private:
  struct Pins {
    std::mutex mutex;
    std::map<void*, int> users;
  };

  static Pins& pins() {
    static auto& instance = *new Pins;
    return instance;
  }

  void* host_;
};

namespace {

// The rest of the fixed bytes pays for aligning the parts that follow.
constexpr uint64_t kPartAlignment = 256;
static_assert(sizeof(AdmissionState) + 6 * kPartAlignment <= kCacheFixedBytes);

uint64_t free_gpu_bytes() {
  size_t free_bytes, total_bytes;
  check(cudaMemGetInfo(&free_bytes, &total_bytes), "measuring free GPU memory");
  return free_bytes;
}

}  // namespace

std::shared_ptr<Cache> Cache::open(const TableConfig& config, std::shared_ptr<HostTable> table,
                                   int device) {
  static auto& pool = *new SharedPool<Cache>;
  current_device();  // Explains why, if there is no GPU at all.
  const BackgroundScope scope(device);
  if (!scope.ok()) {
    int count = 0;
    cudaGetDeviceCount(&count);
    cudaGetLastError();
    fail("found GPU ", device, ", expected a usable one from 0 to ", count - 1);
  }
  const CacheSettings& settings = config.cache;
  const std::string key =
      concat(table->identity(), ' ', device, ' ', std::hexfloat, config.default_value, ' ',
             settings.fraction, ' ', settings.budget_bytes.value_or(0), ' ',
             static_cast<int>(settings.index), settings.adaptive, settings.start_warm);
  return pool.get(key, [&] {
    return std::shared_ptr<Cache>(new Cache(config, std::move(table), device),
                                  [device](Cache* cache) {
                                    const BackgroundScope scope(device);
                                    delete cache;
                                  });
  });
}

Cache::Cache(const TableConfig& config, std::shared_ptr<HostTable> table, int device)
    : device_(device),
      table_(std::move(table)),
      plan_(plan_cache(config, table_->row_count(), free_gpu_bytes())),
      memory_(
          device, plan_.total_bytes(),
          concat("Lower gpucacheper or gpucache_bytes_per_table for table '", config.name, "'")) {
  pinned_ = std::make_unique<PinnedTable>(table_->segment());
  std::byte* cursor = memory_.data();
  const auto take = [&](auto*& part, uint64_t count) {
    part = reinterpret_cast<std::remove_reference_t<decltype(part)>>(cursor);
    cursor += (count * sizeof(*part) + kPartAlignment - 1) & ~(kPartAlignment - 1);
  };
  AdmissionView admission;
  take(admission.state, 1);
  take(admission.candidates, plan_.list_length);
  take(admission.freed_slots, plan_.list_length);
  take(view_.misses.keys, plan_.list_length);
  take(view_.index.entries, plan_.buckets * kBucketEntries);
  take(view_.slots, plan_.capacity * plan_.row_bytes);

  view_.host_index = table_->index();
  view_.host_index.entries = PinnedTable::on_device(view_.host_index.entries);
  view_.host_rows = PinnedTable::on_device(table_->rows());
  view_.index.buckets = plan_.buckets;
  view_.index.seed = view_.host_index.seed;
  view_.shards = admission.state->shards;
  view_.misses.count = &admission.state->miss_count;
  view_.misses.length = plan_.list_length;
  view_.format = table_->format();
  view_.row_bytes = plan_.row_bytes;
  view_.capacity = plan_.capacity;
  view_.default_value = config.default_value;
  view_.index_is_partial = plan_.index_on_host;
  view_.counts_heat = config.cache.adaptive && plan_.capacity > 0;
  view_.keys_are_32_bit = table_->keys_are_32_bit();
  admission.cache = view_;

  load_lookup_kernels();
  admission_ = std::make_unique<Admission>(device, admission);
  if (config.cache.start_warm) start_warm(config.folder);
  const char* save = std::getenv("HOTROW_SAVE_HOT_KEYS");
  if (view_.counts_heat) admission_->start(save && save == std::string("1") ? config.folder : "");
}

Cache::~Cache() = default;

// The saved hot keys come first, and the table's leading rows fill what they leave.
void Cache::start_warm(const std::string& folder) {
  std::vector<int64_t> keys;
  try {
    keys = read_hot_keys(folder).value_or(keys);
  } catch (const Error& error) {
    log(error.what());
  }
  const IndexView index = table_->index();
  for (uint64_t i = 0; i < index.size(); ++i) {
    if (index.entries[i].location < plan_.capacity) keys.push_back(index.entries[i].key);
  }
  prefetch(keys.data(), keys.size());
}

void Cache::prefetch(const int64_t* keys, uint64_t count) {
  constexpr uint64_t kPrefetchDistance = 16;
  const IndexView index = table_->index();
  std::vector<bool> chosen(table_->row_count());
  std::vector<int64_t> fitting;
  for (uint64_t i = 0; i < count && fitting.size() < plan_.capacity; ++i) {
    if (i + kPrefetchDistance < count) index.prefetch(keys[i + kPrefetchDistance]);
    const IndexEntry* entry = index.find(view_.keys_are_32_bit ? signed_key32(keys[i]) : keys[i]);
    if (!entry || chosen[entry->location]) continue;
    chosen[entry->location] = true;
    fitting.push_back(entry->key);
  }
  admission_->prefetch(fitting);
}

CacheCounters Cache::counters() { return admission_->counters(); }

std::vector<int64_t> Cache::hot_keys() { return admission_->hot_keys(); }

}  // namespace hotrow
