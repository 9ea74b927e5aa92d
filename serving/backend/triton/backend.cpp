// The entry points of libtriton_hotrow.so. No exception leaves them.
#include <future>
#include <list>
#include <nlohmann/json.hpp>

#include "backend/triton/scheduler.h"
#include "core/base/file.h"
#include "core/base/log.h"
#include "triton/metrics.h"
#include "triton/series.h"

#ifdef HOTROW_WITH_CUDA
#include "cuda/cache/cache.h"
#endif

namespace hotrow::triton {
namespace {

// What serving/triton/repository/ wrote for a model: its config.pbtxt and its version's folder.
class Settings {
 public:
  explicit Settings(BackendModel* model) {
    constexpr uint32_t kConfigFormat = 1;
    const char *given_name = nullptr, *given_folder = nullptr;
    int kind = 0;
    Message* message = nullptr;
    check(TRITONBACKEND_ModelName(model, &given_name));
    check(TRITONBACKEND_ModelVersion(model, &version));
    check(TRITONBACKEND_ModelRepository(model, &kind, &given_folder));
    check(TRITONBACKEND_ModelConfig(model, kConfigFormat, &message));
    name = given_name;
    folder_ = given_folder;
    config_ = nlohmann::json::parse(text_of(message));
  }

  executor::Program program() const {
    auto program =
        executor::Program::parse(InputFile(version_folder() + "/program.json").read_all());
    // `hotrow serve` makes this folder. Under a plain Triton, nobody prepares new weights.
    const std::string prepared = version_folder() + "/prepared";
    if (!identity_of(prepared).empty()) program.prepared_folder = prepared;
    return program;
  }

  executor::StoredWeights weights() const {
    return executor::StoredWeights::read(version_folder());
  }

  executor::Tables tables() const {
    executor::Tables tables;
    for (TableConfig& config : read_config(concat(folder_, '/', text("view"), "/hps.json"))) {
      if (devices().front() != executor::kCpu) config.cache.devices = devices();
      auto host = HostTable::open(config);
      tables.push_back({std::move(config), std::move(host)});
    }
    return tables;
  }

  std::vector<int> devices() const {
    const nlohmann::json& group = config_.at("instance_group").at(0);
    if (group.at("kind") == "KIND_CPU") return {executor::kCpu};
#ifdef HOTROW_WITH_CUDA
    std::vector<int> devices;
    for (const int ordinal : group.at("gpus").get<std::vector<int>>()) {
      for (const int device : devices_on(ordinal)) devices.push_back(device);
    }
    return devices;
#else
    return group.at("gpus");
#endif
  }

  int64_t workers_per_device() const { return number("workers"); }

  QueuePolicy policy() const {
    return {static_cast<size_t>(number("max_queue")),
            std::chrono::milliseconds(number("max_wait_ms")), number("dynamic_batching") != 0,
            std::chrono::microseconds(number("queue_delay_us")),
            nlohmann::json::parse(text("preferred_batch_sizes"))};
  }

  std::string name;
  uint64_t version = 0;

 private:
  std::string version_folder() const { return concat(folder_, '/', version); }
  std::string text(const char* key) const {
    return config_.at("parameters").at(key).at("string_value");
  }
  int64_t number(const char* key) const { return std::stoll(text(key)); }

  std::string folder_;
  nlohmann::json config_;
};

// The order alternates between the GPUs, so that a light load is spread over them.
std::vector<PlacedWorker> start_workers(const executor::Model& model, const Settings& settings) {
  std::vector<PlacedWorker> workers;
  for (int64_t i = 0; i < settings.workers_per_device(); ++i) {
    for (const int device : settings.devices()) {
      workers.push_back({model.new_worker(device), device});
      workers.back().worker->warm_up();
    }
  }
  return workers;
}

class ServedModel {
 public:
  explicit ServedModel(const Settings& settings)
      : model_(executor::Model::open(settings.program(), settings.weights(), settings.tables(),
                                     settings.devices())),
        scheduler_(settings.name, settings.version, *model_, start_workers(*model_, settings),
                   settings.policy()) {
    for (const executor::Table& table : model_->tables()) publish_table(settings, table);
  }

  Scheduler& scheduler() { return scheduler_; }

 private:
  void publish_table(const Settings& settings, const executor::Table& table) {
    const Labels labels{{"model", settings.name},
                        {"version", std::to_string(settings.version)},
                        {"table", table.config.name}};
    gauges_.emplace_back("hotrow_table_rows", "Rows loaded from files", labels,
                         table.host->row_count());
    publish(table.config, table.host);
#ifdef HOTROW_WITH_CUDA
    for (const int device : settings.devices()) {
      if (device == executor::kCpu) continue;
      const auto cache = Cache::open(table.config, table.host, device);  // The model's own.
      publish(table.config, cache);
      Labels on_gpu = labels;
      on_gpu.emplace_back("gpu", std::to_string(device));
      gauges_.emplace_back("hotrow_cache_bytes", "GPU memory of the cache", on_gpu,
                           cache->plan().total_bytes());
    }
#endif
  }

  const std::unique_ptr<executor::Model> model_;
  Scheduler scheduler_;
  std::list<Gauge> gauges_;
};

template <typename Work>
Failure* as_failure(Work work) noexcept {
  try {
    work();
    return nullptr;
  } catch (...) {
    const Refusal refusal = refusal_for(std::current_exception());
    return TRITONSERVER_ErrorNew(kInternalCode, refusal.message.c_str());
  }
}

ServedModel* state_of(BackendModel* model) {
  void* state = nullptr;
  check(TRITONBACKEND_ModelState(model, &state));
  return static_cast<ServedModel*>(state);
}

}  // namespace

extern "C" {

HOTROW_API Failure* TRITONBACKEND_ModelInitialize(BackendModel* model) {
  return as_failure([&] {
    // PyTorch keeps GPU memory for each thread that has used cuBLAS, and passes it on when the
    // thread ends. Triton's loading threads never end, so a new thread does the loading.
    auto served = std::async(std::launch::async, [&] {
                    return std::make_unique<ServedModel>(Settings(model));
                  }).get();
    check(TRITONBACKEND_ModelSetState(model, served.get()));
    served.release();
  });
}

// Triton calls this once every request has been released and every instance's thread has ended.
HOTROW_API Failure* TRITONBACKEND_ModelFinalize(BackendModel* model) {
  return as_failure([&] { delete state_of(model); });
}

HOTROW_API Failure* TRITONBACKEND_ModelInstanceExecute(Instance* instance, Request** requests,
                                                       uint32_t count) {
  Scheduler* scheduler = nullptr;
  if (Failure* failure = as_failure([&] {
        BackendModel* model = nullptr;
        check(TRITONBACKEND_ModelInstanceModel(instance, &model));
        scheduler = &state_of(model)->scheduler();
      })) {
    return failure;
  }
  // From here on the requests are ours, and returning a failure would release them a second time.
  try {
    for (uint32_t i = 0; i < count; ++i) scheduler->submit(instance, requests[i]);
  } catch (const std::exception& error) {
    log_error(concat("cannot schedule a request: ", error.what()));
  }
  return nullptr;
}

}  // extern "C"
}  // namespace hotrow::triton
