// The protocol of HPS's Triton backend. A request has the keys of all the tables, one table after
// another, and the number for each table. Its reply has their rows, flat and in the same order.
#include <map>

#include "backend/executor/model.h"
#include "backend/executor/nvtx.h"

#ifdef HOTROW_WITH_CUDA
#include "backend/executor/gpu/lookups.h"
#include "backend/executor/gpu/resources.h"
#endif

namespace hotrow::executor {
namespace {

constexpr size_t kKeys = 0, kCounts = 1;

std::vector<int32_t> counts_of(const Request& request) {
  std::vector<int32_t> counts(element_count(request[kCounts].shape));
  request[kCounts].copy_to(counts.data(), 0, counts.size() * sizeof(int32_t));
  return counts;
}

int64_t values_in_reply(const std::vector<int32_t>& counts, const Tables& tables) {
  int64_t values = 0;
  for (size_t i = 0; i < counts.size(); ++i) {
    values += int64_t{counts[i]} * tables[i].config.format.width;
  }
  return values;
}

// One lookup node that reads each table once.
LookupNodes one_lookup_in_each(const Tables& tables) {
  LookupNodes nodes(1);
  for (size_t table = 0; table < tables.size(); ++table) {
    nodes[0].push_back({table, Combiner::kNone, 0, false, false, false});
  }
  return nodes;
}

class TablesWorker : public Worker {
 public:
  TablesWorker(const Tables& tables, const LookupNodes& nodes) : tables_(tables), nodes_(nodes) {}

  std::vector<Tensors> run(const Batch& batch) final {
    const NvtxRange range("hotrow: look up");
    // Each request's keys are followed by its reply.
    Tensors buffers;
    for (const Request* request : batch) {
      const int64_t values = values_in_reply(counts_of(*request), tables_);
      buffers.push_back({DataType::kInt64, (*request)[kKeys].shape, nullptr});
      buffers.push_back({DataType::kFloat32, {values}, nullptr});
    }
    pack_into(reserve(packed_size(buffers)), buffers);
    std::vector<Tensors> replies;
    for (size_t i = 0; i < batch.size(); ++i) {
      const Tensor &keys = buffers[2 * i], &rows = buffers[2 * i + 1];
      (*batch[i])[kKeys].copy_to(keys.data, 0, byte_count(keys));
      answer(counts_of(*batch[i]), static_cast<int64_t*>(keys.data),
             static_cast<float*>(rows.data));
      replies.push_back({rows});
    }
    finish();
    return replies;
  }

  void warm_up() final {}

 protected:
  virtual std::byte* reserve(size_t bytes) { return buffer_.reserve(bytes); }
  virtual void look_up(const Tensors& keys, const Tensors& rows) {
    HostLookups(nodes_, tables_).look_up(0, keys, rows);
  }
  virtual void finish() {}

 private:
  void answer(const std::vector<int32_t>& counts, int64_t* keys, float* rows) {
    Tensors inputs, outputs;
    for (size_t table = 0; table < counts.size(); ++table) {
      const int64_t count = counts[table], width = tables_[table].config.format.width;
      inputs.push_back({DataType::kInt64, {count}, keys});
      outputs.push_back({DataType::kFloat32, {count, width}, rows});
      keys += count;
      rows += count * width;
    }
    look_up(inputs, outputs);
  }

  const Tables& tables_;
  const LookupNodes& nodes_;
  HostBuffer buffer_;
};

#ifdef HOTROW_WITH_CUDA
// The kernel reads the keys from pinned host memory and writes the rows there, so nothing is
// copied.
class GpuTablesWorker final : public TablesWorker {
 public:
  GpuTablesWorker(const GpuTables& gpu, const LookupNodes& nodes)
      : TablesWorker(gpu.tables, nodes),
        gpu_(gpu),
        stream_(gpu.device),
        buffer_(gpu.device),
        lookups_(gpu, nodes, stream_) {}

 private:
  std::byte* reserve(size_t bytes) override {
    wait_for(stream_, gpu_);  // A batch that failed halfway may have left work behind.
    buffer_.grow_to(bytes);
    return buffer_.data();
  }
  void look_up(const Tensors& keys, const Tensors& rows) override {
    lookups_.look_up(0, keys, rows);
  }
  void finish() override { wait_for(stream_, gpu_); }

  const GpuTables& gpu_;
  const WorkerStream stream_;
  PinnedBuffer buffer_;
  GpuLookups lookups_;
};
#endif

class BareTables final : public Model {
 public:
  BareTables(Program program, Tables given, const std::vector<int>& devices)
      : Model(std::move(program), std::move(given)), nodes_(one_lookup_in_each(tables())) {
    for (const int device : devices) {
      if (device == kCpu) continue;
#ifdef HOTROW_WITH_CUDA
      gpus_.try_emplace(device, tables(), device);
#else
      fail("this hotrow was built without CUDA");
#endif
    }
  }

  int64_t check(const Request& request) const override {
    check_shapes(request);
    const int64_t keys = element_count(request[kKeys].shape);
    const std::vector<int32_t> counts = counts_of(request);
    int64_t total = 0;
    bool are_valid = counts.size() == tables().size();
    for (const int32_t count : counts) {
      are_valid &= count >= 0;
      total += count;
    }
    if (!are_valid || total != keys) {
      constexpr size_t kMostShown = 16;
      const Shape shown(counts.begin(), counts.begin() + std::min(counts.size(), kMostShown));
      fail("input NUMKEYS: found ", describe(shown), ", expected ", tables().size(),
           " counts, one for each table, that add up to the ", keys, " of KEYS");
    }
    const int64_t bytes = values_in_reply(counts, tables()) * sizeof(float);
    if (bytes > program().max_size) {
      fail("input KEYS: the rows of these ", keys, " keys take ", bytes,
           " bytes, and a reply may have at most ", program().max_size,
           "; split the request, or raise max_batch_size in the configuration");
    }
    return bytes;
  }

  bool can_join(const Request&, const Request&) const override { return true; }

  std::unique_ptr<Worker> new_worker([[maybe_unused]] int device) const override {
#ifdef HOTROW_WITH_CUDA
    if (device != kCpu) return std::make_unique<GpuTablesWorker>(gpus_.at(device), nodes_);
#endif
    return std::make_unique<TablesWorker>(tables(), nodes_);
  }

 private:
  const LookupNodes nodes_;
#ifdef HOTROW_WITH_CUDA
  std::map<int, GpuTables> gpus_;
#endif
};

}  // namespace

std::unique_ptr<Model> open_bare_tables(Program program, Tables tables,
                                        const std::vector<int>& devices) {
  return std::make_unique<BareTables>(std::move(program), std::move(tables), devices);
}

}  // namespace hotrow::executor
