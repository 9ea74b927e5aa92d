// Keeps each batch of Triton's TensorRT backend to one version, and names that in its replies.
//
// This relies on the order of that backend's calls:
// - It initialises an instance on one thread. It asks for the instance's name, creates the engine's
//   execution context, which attaches our plugin, and then sets the instance's state.
// - An execution asks for that state, creates all its responses, and then launches the engine.
// - It sends every response. An error may go at any time, but outputs go only after the whole batch
//   has left the GPU, and from another thread.
//
// So a batch's transaction begins at its first response. It finishes at the first reply with
// outputs, or else at the last error. The next batch may have begun by then.
#include <atomic>
#include <map>
#include <mutex>
#include <utility>

#include "triton/engine_batch.h"
#include "triton/gate/gate.h"

namespace hotrow::triton {
namespace {

// One thread uses it at a time, as the backend hands the batch from one to the next.
struct EngineBatch {
  explicit EngineBatch(const BeginBatch& begin) {
    try {
      finish_transaction = begin();
      is_running = true;
    } catch (const std::exception& error) {
      // The backend would never answer a request whose response it could not create.
      problem = error.what();
    }
  }

  void finish() {
    if (!std::exchange(is_running, false)) return;
    try {
      version = finish_transaction();
      if (!version) problem = "a tiered table was updated during the request; try again";
    } catch (const std::exception& error) {
      problem = error.what();
    }
  }

  FinishBatch finish_transaction;
  bool is_running = false;
  size_t unsent = 0;
  std::optional<uint64_t> version;
  std::string problem;  // Why it has no version.
};

struct Engines {
  std::mutex mutex;
  std::map<Instance*, std::weak_ptr<const BeginBatch>> by_instance;
  std::map<Response*, std::shared_ptr<EngineBatch>> batches;
};

// Never destroyed, since requests may still end while the process exits.
Engines& engines() {
  static Engines& only = *new Engines;
  return only;
}

// Spares a server without engines the lock.
std::atomic<bool> has_engines{false};

thread_local std::weak_ptr<const BeginBatch> attached_engine, executing_engine;
// It is kept until the thread's next batch, as ReadTransaction requires.
thread_local std::shared_ptr<EngineBatch> latest_batch;
thread_local bool execution_has_batch = false;

void add_to_batch(Response* response, const BeginBatch& begin) {
  // Requests that are refused before the launch get their errors one after another.
  if (!std::exchange(execution_has_batch, true) || latest_batch->unsent == 0) {
    latest_batch = std::make_shared<EngineBatch>(begin);
  }
  ++latest_batch->unsent;
  const std::lock_guard lock(engines().mutex);
  engines().batches.insert_or_assign(response, latest_batch);
}

}  // namespace

void note_instance_is_ready(Instance* instance) {
  const std::lock_guard lock(engines().mutex);
  engines().by_instance.insert_or_assign(instance, std::exchange(attached_engine, {}));
}

void note_execution(Instance* instance) {
  if (!has_engines) return;
  execution_has_batch = false;
  const std::lock_guard lock(engines().mutex);
  executing_engine = engines().by_instance[instance];
}

Failure* finish_engine_reply(Response* response, bool has_failed) {
  if (!has_engines) return nullptr;
  std::unique_lock lock(engines().mutex);
  const auto entry = engines().batches.extract(response);
  lock.unlock();
  if (!entry) return nullptr;
  EngineBatch& batch = *entry.mapped();
  if (--batch.unsent == 0 || !has_failed) batch.finish();
  if (has_failed) return nullptr;
  if (!batch.version) return unavailable(batch.problem);
  static const auto set_parameter = find_function<Failure*, Response*, const char*, int64_t>(
      "TRITONBACKEND_ResponseSetIntParameter");
  return set_parameter(response, kVersionParameter, *batch.version);
}

extern "C" {

void hotrow_fence_instance(const std::weak_ptr<const BeginBatch>& begin) {
  has_engines = true;
  attached_engine = begin;
}

// An earlier load on this thread may have failed after it had attached an engine.
HOTROW_API Failure* TRITONBACKEND_ModelInstanceName(Instance* instance, const char** name) {
  static const auto next = ORIGINAL(TRITONBACKEND_ModelInstanceName);
  attached_engine.reset();
  return next(instance, name);
}

HOTROW_API Failure* TRITONBACKEND_ResponseNew(Response** response, Request* request) {
  static const auto next = ORIGINAL(TRITONBACKEND_ResponseNew);
  Failure* failure = next(response, request);
  if (failure || !has_engines) return failure;
  if (const auto begin = executing_engine.lock()) add_to_batch(*response, *begin);
  return nullptr;
}

}  // extern "C"
}  // namespace hotrow::triton
