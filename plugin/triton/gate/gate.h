// libhotrow_gate.so is preloaded into Triton, where it interposes a few calls of Triton's C API to
// bound queues, measure traffic, keep an engine's batches to one version, supervise the Python
// backend's processes and restrict model control. It is a library of its own because
// libhps_plugin.so, which other programs load too, exports only its own names.
#pragma once

#include <cstdlib>
#include <string>
#include <vector>

#include "triton/api.h"

// The function that ours of the same name hides.
#define ORIGINAL(name) reinterpret_cast<decltype(&name)>(dlsym(RTLD_NEXT, #name))

namespace hotrow::triton {

struct BackendModel;
struct Instance;
struct Response;

inline Failure* unavailable(const std::string& reason) {
  return call<Failure*>("TRITONSERVER_ErrorNew", kUnavailableCode, reason.c_str());
}

// The code that an error of Triton's own should have.
int code_for_caller(int code, const char* message);

// The descriptor of the socket to `hotrow serve`, as text. It is null in a plain Triton.
inline const char* control_socket() { return std::getenv("HOTROW_CONTROL_SOCKET"); }

struct ModelVersion {
  std::string name;
  int64_t version;
};

// The model versions that have lost one of their Python backend processes, loaded or not.
std::vector<ModelVersion> versions_with_a_lost_stub();
// Those of them that Triton still sends requests to.
std::vector<ModelVersion> broken_versions(Server* server);

// Marks this thread as asking Triton about readiness, for as long as it exists. Newer releases
// then enter the Python backend, which must not be taken for an execution, or reap a dead stub.
struct ReadinessProbe {
  ReadinessProbe();
  ~ReadinessProbe();
};

// These tell engine_batches.cpp of calls that other files interpose.
void note_instance_is_ready(Instance* instance);
void note_execution(Instance* instance);
// Names the version in an engine's reply. If it has none, it returns the error to send instead.
Failure* finish_engine_reply(Response* response, bool has_failed);

// Why this process can no longer use its GPU, or nothing.
std::string gpu_fault();

// Lets `hotrow serve` report a problem that only it can see, such as a store that is down.
void mark_ready(const std::string& model, bool is_ready);

}  // namespace hotrow::triton
