// Stands in for Triton's TensorRT backend, whose order of calls it keeps, and for a GPU. It loads
// the real plugin, and computes the model of support/releases.py. Its "engine" is a text file with
// the bundle's id and the weights' stamp.
#include <condition_variable>
#include <deque>
#include <fstream>
#include <mutex>
#include <thread>

#include "../../../serving/backend/triton/api.h"
#include "core/lookup/host_table.h"
#include "tensorrt/abi.h"

namespace hotrow::triton {

extern "C" {
trt::IPluginCreatorInterface* const* getCreators(int32_t& count);
Failure* TRITONBACKEND_ModelInstanceName(Instance*, const char** name);
Failure* TRITONBACKEND_ModelInstanceState(Instance*, void** state);
Failure* TRITONBACKEND_ModelInstanceSetState(Instance*, void* state);
}

namespace {

using namespace std::chrono_literals;

constexpr int32_t kWidth = 4, kRows = 200;

// Like a GPU's cache, it follows its table a moment later, on a thread of its own. A tiered table
// is read directly.
class LaggingCache {
 public:
  explicit LaggingCache(const TableConfig& config) : table_(HostTable::open(config)) {
    if (table_->is_tiered()) return;
    follow();
    thread_ = std::thread([this] {
      while (!stopping_) {
        table_->epochs().wait_past(snapshot_->generation(), 20ms);
        if (table_->epochs().generation() == snapshot_->generation()) continue;
        std::this_thread::sleep_for(3ms);
        follow();
      }
    });
  }
  ~LaggingCache() {
    stopping_ = true;
    if (thread_.joinable()) thread_.join();
  }

  bool is_tiered() const { return table_->is_tiered(); }

  std::vector<float> rows() {
    if (is_tiered()) return read_table();
    const std::lock_guard lock(mutex_);
    return rows_;
  }

 private:
  std::vector<float> read_table() const {
    std::vector<int64_t> keys;
    for (int64_t key = 0; key < kRows; ++key) keys.push_back(key);
    std::vector<float> rows(kRows * kWidth);
    table_->lookup(keys.data(), kRows, 0, rows.data());
    return rows;
  }

  void follow() {
    std::unique_ptr<Snapshot> next(new Snapshot(table_->epochs().snapshot()));
    const std::lock_guard lock(mutex_);
    rows_ = read_table();
    mark_ = std::make_unique<HostTable::CacheMark>(*table_, *next);
    snapshot_ = std::move(next);
  }

  const std::shared_ptr<HostTable> table_;
  std::unique_ptr<Snapshot> snapshot_;
  std::unique_ptr<HostTable::CacheMark> mark_;
  std::mutex mutex_;
  std::vector<float> rows_;
  std::atomic<bool> stopping_{false};
  std::thread thread_;
};

struct Batch {
  std::vector<Request*> requests;
  std::vector<Response*> responses;
  std::vector<float> a, b, again;
};

std::vector<int64_t> keys_of(Request* request) {
  RequestInput* input;
  const void* data;
  uint64_t bytes;
  int memory = kCpuMemory;
  int64_t device = 0;
  check(TRITONBACKEND_RequestInput(request, "k", &input));
  check(TRITONBACKEND_InputBuffer(input, 0, &data, &bytes, &memory, &device));
  std::vector<int64_t> keys(bytes / sizeof(int64_t));
  std::copy_n(static_cast<const char*>(data), bytes, reinterpret_cast<char*>(keys.data()));
  return keys;
}

class Engine {
 public:
  explicit Engine(const std::string& path) {
    std::string id;
    std::ifstream(path) >> id >> stamp_;
    using Type = trt::PluginFieldType;
    const int32_t one = 1, zero = 0;
    const trt::PluginField fields[] = {
        {"format_version", &one, Type::kINT32, 1},
        {"ps_config_file", "hps.json", Type::kCHAR, 8},
        {"model_name", "m", Type::kCHAR, 1},
        {"bundle_id", id.data(), Type::kCHAR, static_cast<int32_t>(id.size())},
        {"table_id", &zero, Type::kINT32, 1},
        {"emb_vec_size", &kWidth, Type::kINT32, 1}};
    const trt::PluginFieldCollection stored{6, fields};
    int32_t count;
    auto* creator = static_cast<trt::IPluginCreatorV3One*>(getCreators(count)[0]);
    plugin_.reset(creator->createPlugin("node", &stored, trt::TensorRTPhase::kRUNTIME));
    for (const TableConfig& table : read_config(locate_config(id, ""))) {
      (table.name == "a" ? a_ : b_).emplace(table);
    }
    completion_ = std::thread([this] {
      while (complete_next()) {
      }
    });
  }
  ~Engine() {
    hand_over({});
    completion_.join();
  }

  // Without a GPU this fails, but only after it has done all that concerns Triton.
  void create_context() {
    auto* runtime = static_cast<trt::IPluginV3OneRuntime*>(
        plugin_->getCapabilityInterface(trt::PluginCapabilityType::kRUNTIME));
    delete runtime->attachToContext(nullptr);
  }

  void execute(Batch batch) {
    for (Request* request : batch.requests) {
      check(TRITONBACKEND_ResponseNew(&batch.responses.emplace_back(), request));
      std::this_thread::sleep_for(200us);  // A fence may go up between two responses of a batch.
    }
    for (size_t i = 0; i < batch.requests.size(); ++i) {
      if (keys_of(batch.requests[i])[0] >= 0) continue;
      Failure* failure = TRITONSERVER_ErrorNew(kInvalidArgumentCode, "a negative key");
      check(TRITONBACKEND_ResponseSend(batch.responses[i], kFinalResponse, failure));
      TRITONSERVER_ErrorDelete(failure);
      batch.responses[i] = nullptr;
    }
    batch.a = a_->rows();
    // The plugin makes a tiered table's lookups before the launch returns.
    if (a_->is_tiered()) read_the_rest(batch);
    hand_over(std::move(batch));
  }

 private:
  void read_the_rest(Batch& batch) {
    std::this_thread::sleep_for(5ms);
    batch.b = b_->rows();
    batch.again = a_->rows();
  }

  // It returns once the batch has started, so the next one begins before this one has ended.
  void hand_over(Batch batch) {
    std::unique_lock lock(mutex_);
    queue_.push_back(std::move(batch));
    changed_.notify_all();
    changed_.wait(lock, [this] { return queue_.empty(); });
  }

  bool complete_next() {
    std::unique_lock lock(mutex_);
    changed_.wait(lock, [this] { return !queue_.empty(); });
    Batch batch = std::move(queue_.front());
    queue_.pop_front();
    changed_.notify_all();
    lock.unlock();
    if (batch.requests.empty()) return false;
    if (!a_->is_tiered()) read_the_rest(batch);
    for (size_t i = 0; i < batch.requests.size(); ++i) {
      if (batch.responses[i]) answer(batch, keys_of(batch.requests[i]), batch.responses[i]);
    }
    for (Request* request : batch.requests) {
      check(TRITONBACKEND_RequestRelease(request, kReleaseAll));
    }
    return true;
  }

  void answer(const Batch& batch, const std::vector<int64_t>& keys, Response* response) const {
    const int64_t shape[] = {static_cast<int64_t>(keys.size()), 1, 4 * kWidth};
    ResponseOutput* output;
    void* data;
    int memory = kCpuMemory;
    int64_t device = 0;
    check(TRITONBACKEND_ResponseOutput(response, &output, "y", kTypeFp32, shape, 3));
    check(TRITONBACKEND_OutputBuffer(output, &data, shape[0] * shape[2] * sizeof(float), &memory,
                                     &device));
    auto* out = static_cast<float*>(data);
    for (const int64_t key : keys) {
      out = std::copy_n(&batch.a[key * kWidth], kWidth, out);
      out = std::copy_n(&batch.b[key * kWidth], kWidth, out);
      out = std::fill_n(out, kWidth, stamp_);
      out = std::copy_n(&batch.again[key * kWidth], kWidth, out);
    }
    check(TRITONBACKEND_ResponseSend(response, kFinalResponse, nullptr));
  }

  float stamp_;
  std::unique_ptr<trt::IPluginV3> plugin_;
  std::optional<LaggingCache> a_, b_;
  std::mutex mutex_;
  std::condition_variable changed_;
  std::deque<Batch> queue_;
  std::thread completion_;
};

Engine* engine_of(Instance* instance) {
  void* state;
  check(TRITONBACKEND_ModelInstanceState(instance, &state));
  return static_cast<Engine*>(state);
}

}  // namespace

extern "C" {

Failure* TRITONBACKEND_ModelInstanceInitialize(Instance* instance) {
  const char *name, *folder;
  BackendModel* model;
  int kind;
  uint64_t version;
  check(TRITONBACKEND_ModelInstanceModel(instance, &model));
  check(TRITONBACKEND_ModelRepository(model, &kind, &folder));
  check(TRITONBACKEND_ModelVersion(model, &version));
  // An instance may find its engine loaded already.
  auto* engine = new Engine(concat(folder, '/', version, "/model.plan"));
  check(TRITONBACKEND_ModelInstanceName(instance, &name));
  engine->create_context();
  return TRITONBACKEND_ModelInstanceSetState(instance, engine);
}

Failure* TRITONBACKEND_ModelInstanceFinalize(Instance* instance) {
  delete engine_of(instance);
  return nullptr;
}

Failure* TRITONBACKEND_ModelInstanceExecute(Instance* instance, Request** requests,
                                            uint32_t count) {
  engine_of(instance)->execute({{requests, requests + count}});
  return nullptr;
}

}  // extern "C"
}  // namespace hotrow::triton
