// Makes Triton's health endpoints tell the truth. By itself, Triton calls a model ready from the
// time it loads until it unloads, whatever has happened to its processes, its GPU or its store.
#include <mutex>
#include <set>

#include "triton/gate/gate.h"

namespace hotrow::triton {

extern "C" HOTROW_API Failure* TRITONSERVER_ServerModelIsReady(Server* server, const char* model,
                                                               int64_t version, bool* is_ready);

namespace {

struct Marked {
  std::mutex mutex;
  std::set<std::string> unready_models;
};

// Never destroyed, since probes may still arrive while the process exits.
Marked& marked() {
  static Marked& only = *new Marked;
  return only;
}

std::set<std::string> unready_models(Server* server) {
  std::unique_lock lock(marked().mutex);
  std::set<std::string> names = marked().unready_models;
  lock.unlock();
  for (const ModelVersion& model : broken_versions(server)) {
    // The steps of an ensemble are named MODEL.VERSION.STEP, and MODEL itself has no dot.
    names.insert(model.name.substr(0, model.name.find('.')));
  }
  return names;
}

}  // namespace

std::vector<ModelVersion> broken_versions(Server* server) {
  const ReadinessProbe probe;
  std::vector<ModelVersion> broken;
  for (const ModelVersion& model : versions_with_a_lost_stub()) {
    bool is_loaded = false;
    if (Failure* failure = ORIGINAL(TRITONSERVER_ServerModelIsReady)(server, model.name.c_str(),
                                                                     model.version, &is_loaded)) {
      call<void>("TRITONSERVER_ErrorDelete", failure);  // The server is shutting down.
    } else if (is_loaded) {
      broken.push_back(model);
    }
  }
  return broken;
}

std::string gpu_fault() {
  // libhps_plugin.so has this function only if it was built with CUDA.
  static const auto ask =
      reinterpret_cast<const char* (*)()>(dlsym(RTLD_DEFAULT, "hotrow_gpu_fault"));
  return ask ? ask() : "";
}

void mark_ready(const std::string& model, bool is_ready) {
  const std::lock_guard lock(marked().mutex);
  if (is_ready) {
    marked().unready_models.erase(model);
  } else {
    marked().unready_models.insert(model);
  }
}

extern "C" {

// Without `hotrow serve`, only a restart mends a lost stub, so liveness asks for one.
HOTROW_API Failure* TRITONSERVER_ServerIsLive(Server* server, bool* is_live) {
  Failure* failure = ORIGINAL(TRITONSERVER_ServerIsLive)(server, is_live);
  if (!failure && *is_live && !control_socket()) {
    *is_live = gpu_fault().empty() && broken_versions(server).empty();
  }
  return failure;
}

HOTROW_API Failure* TRITONSERVER_ServerIsReady(Server* server, bool* is_ready) {
  const ReadinessProbe probe;
  Failure* failure = ORIGINAL(TRITONSERVER_ServerIsReady)(server, is_ready);
  if (!failure && *is_ready) *is_ready = gpu_fault().empty() && unready_models(server).empty();
  return failure;
}

Failure* TRITONSERVER_ServerModelIsReady(Server* server, const char* model, int64_t version,
                                         bool* is_ready) {
  const ReadinessProbe probe;
  Failure* failure = ORIGINAL(TRITONSERVER_ServerModelIsReady)(server, model, version, is_ready);
  if (!failure && *is_ready) {
    *is_ready = gpu_fault().empty() && unready_models(server).count(model) == 0;
  }
  return failure;
}

}  // extern "C"
}  // namespace hotrow::triton
