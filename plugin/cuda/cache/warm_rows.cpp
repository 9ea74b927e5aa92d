#include "cuda/cache/warm_rows.h"

#include <unistd.h>

#include <algorithm>
#include <cstring>
#include <thread>

#include "core/base/checksum.h"
#include "core/base/parallel.h"
#include "core/base/process.h"
#include "core/base/shared_pool.h"
#include "core/config/hot_keys.h"
#include "core/lookup/ranking.h"
#include "cuda/base/device.h"
#include "cuda/base/runtime.h"

namespace hotrow {
namespace {

constexpr uint64_t kChunkBytes = 8 << 20;

// The start of a shared segment. The rows' entry numbers follow it.
struct Directory {
  std::atomic<uint64_t> holder;  // The stamp of the process that owns the GPU memory, or zero.
  uint64_t count;
  uint32_t generation;
  cudaIpcMemHandle_t handles[kMaxPartitions];
};

Directory& directory_in(const Segment& segment) {
  return *reinterpret_cast<Directory*>(segment.data());
}

uint64_t* entries_in(const Segment& segment) {
  return reinterpret_cast<uint64_t*>(segment.data() + sizeof(Directory));
}

// Returns zero if the process that filled the segment has ended, or has let go of it.
pid_t holder_of(const Segment& segment) {
  const uint64_t holder = directory_in(segment).holder;
  return holder != 0 && process_stamp(process_of(holder)) == holder ? process_of(holder) : 0;
}

std::string segment_name(const TableConfig& config, const HostTable& table, const CachePlan& plan) {
  std::string identity = concat(table.memory().header().id, ' ', plan.capacity, ' ', plan.warm_rows,
                                ' ', config.cache.warm_rows_choice);
  // Use bus ids, because a device number may mean another GPU in another process.
  for (const int peer : config.cache.devices) {
    char bus_id[32];
    check(cudaDeviceGetPCIBusId(bus_id, sizeof bus_id, cuda_ordinal(peer)), "identifying a GPU");
    identity += bus_id;
  }
  return concat("warm-rows1-", std::hex, hash_text(identity));
}

}  // namespace

std::string why_no_peers(const std::vector<int>& devices, int device) {
  if (devices.size() > kMaxPartitions)
    return concat("it has more than ", kMaxPartitions, " partitions");
  if (std::count(devices.begin(), devices.end(), device) == 0) {
    return concat("GPU ", device, " is not in deployed_device_list");
  }
  for (const int reader : devices) {
    for (const int holder : devices) {
      const int from = cuda_ordinal(reader), to = cuda_ordinal(holder);
      int can = from == to;
      if (!can && cudaDeviceCanAccessPeer(&can, from, to) != cudaSuccess) cudaGetLastError();
      if (!can) return concat("GPU ", reader, " has no peer access to GPU ", holder);
    }
  }
  return "";
}

class WarmRows::Shared {
 public:
  Shared(const std::string& name, const TableConfig& config, const HostTable& table,
         const CachePlan& plan) {
    const PathLock creating(config.folder + "/key");
    segment = Segment::attach([&](const std::string& found) { return found == name; },
                              [](const Segment& found) {
                                // Only once we have a lease can the holder not free the rows.
                                const pid_t holder = found.take_lease() ? holder_of(found) : 0;
                                return holder != 0 && holder != getpid();
                              });
    if (!segment) fill(name, config, table, plan);
  }

  // CUDA forbids freeing memory that another process has opened. Each such process has a lease on
  // the segment, and the memory is freed once the last of those has ended.
  ~Shared() {
    if (buffers.empty()) return;
    directory_in(*segment).holder = 0;
    if (!segment->has_leases()) return;
    std::thread([leased = std::move(segment), kept = std::move(buffers)] {
      leased->wait_for_leases();
    }).detach();
  }

  std::unique_ptr<Segment> segment;
  std::vector<std::unique_ptr<DeviceBuffer>> buffers;  // Empty if another process holds the parts.

 private:
  void fill(const std::string& name, const TableConfig& config, const HostTable& table,
            const CachePlan& plan) {
    const std::vector<int>& devices = config.cache.devices;
    const Snapshot snapshot = table.epochs().snapshot();
    std::vector<RankedRow> rows = rank_rows(table, snapshot, hot_keys_or_none(config.folder),
                                            plan.capacity + plan.warm_rows * devices.size(), true);
    rows.erase(rows.begin(), rows.begin() + std::min(plan.capacity, rows.size()));
    segment =
        Segment::create(name, Segment::align(sizeof(Directory) + rows.size() * sizeof(uint64_t)));
    Directory& directory = directory_in(*segment);
    directory.count = rows.size();
    directory.generation = snapshot.generation();
    for (uint64_t i = 0; i < rows.size(); ++i) entries_in(*segment)[i] = rows[i].entry;

    const std::byte* const host_rows = table.memory().rows();
    const uint64_t partitions = devices.size(), step = kChunkBytes / plan.row_bytes;
    for (uint64_t partition = 0; partition < partitions; ++partition) {
      buffers.push_back(std::make_unique<DeviceBuffer>(
          devices[partition], plan.warm_bytes(),
          concat("Lower gpucacheper for table '", config.name, "'")));
      const uint64_t count = (rows.size() + partitions - 1 - partition) / partitions;
      parallel_for((count + step - 1) / step, [&](uint64_t chunk, bool) {
        const uint64_t first = chunk * step, length = std::min(step, count - first);
        std::vector<std::byte> gathered(length * plan.row_bytes);
        for (uint64_t i = 0; i < length; ++i) {
          std::memcpy(&gathered[i * plan.row_bytes],
                      host_rows + rows[(first + i) * partitions + partition].row * plan.row_bytes,
                      plan.row_bytes);
        }
        const BackgroundScope scope(devices[partition]);
        copy_to_gpu(buffers[partition]->data() + first * plan.row_bytes, gathered.data(),
                    gathered.size());
      });
      const BackgroundScope scope(devices[partition]);
      check(cudaIpcGetMemHandle(&directory.handles[partition], buffers[partition]->data()),
            "sharing the warm rows");
    }
    directory.holder = process_stamp(getpid());
    segment->publish();
  }
};

WarmRows::WarmRows(const TableConfig& config, const HostTable& table, const CachePlan& plan,
                   int device) {
  static auto& pool = *new SharedPool<Shared>;
  const std::vector<int>& devices = config.cache.devices;
  const std::string name = segment_name(config, table, plan);
  shared_ = pool.get(name, [&] { return std::make_shared<Shared>(name, config, table, plan); });

  for (size_t partition = 0; partition < devices.size(); ++partition) {
    void* part;
    if (shared_->buffers.empty()) {
      check(cudaIpcOpenMemHandle(&part, directory_in(*shared_->segment).handles[partition],
                                 cudaIpcMemLazyEnablePeerAccess),
            "opening another process's warm rows");
      imports_.emplace_back(part, cudaIpcCloseMemHandle);
    } else {
      part = shared_->buffers[partition]->data();
      const int peer = cuda_ordinal(devices[partition]);
      const cudaError_t status =
          peer == cuda_ordinal(device) ? cudaSuccess : cudaDeviceEnablePeerAccess(peer, 0);
      if (status != cudaErrorPeerAccessAlreadyEnabled) check(status, "enabling peer access");
      cudaGetLastError();
    }
    parts_.push_back(static_cast<const std::byte*>(part));
  }
}

bool WarmRows::exist(const TableConfig& config, const HostTable& table, const CachePlan& plan) {
  const std::string name = segment_name(config, table, plan);
  return Segment::attach([&](const std::string& found) { return found == name; },
                         [](const Segment& found) { return holder_of(found) != 0; }) != nullptr;
}

uint64_t WarmRows::count() const { return directory_in(*shared_->segment).count; }
const uint64_t* WarmRows::entries() const { return entries_in(*shared_->segment); }
uint32_t WarmRows::generation() const { return directory_in(*shared_->segment).generation; }

}  // namespace hotrow
