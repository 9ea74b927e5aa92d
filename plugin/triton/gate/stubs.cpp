// Fences off a stub, the process of a Python backend instance, once Triton has given up on it.
//
// Triton and a stub exchange requests and replies through two queues, and a reply does not say
// which request it answers. When a stub misses its heartbeat for a second, Triton fails and frees
// the request but goes on using the queues. If the stub was only stalled, it then reads the freed
// request, which can crash the server, and its late reply is delivered to the next caller.
//
// The invariant here is that a stub that Triton has given up on never runs again, and that its
// queues are never used again. At the moment when the backend creates its "not healthy" error, we
// kill the stub and wait for its death, while the request is still alive. Every later execution of
// that instance fails before it reaches the queues. This relies on Triton running each instance's
// executions on one thread of its own, and starting its stub on the thread that initialises it.
#include <fcntl.h>
#include <signal.h>
#include <sys/mman.h>
#include <sys/wait.h>
#include <unistd.h>

#include <cstring>
#include <map>
#include <mutex>
#include <utility>

#include "core/base/log.h"
#include "triton/gate/gate.h"

namespace hotrow::triton {

struct ResponseFactory;

namespace {

constexpr const char* kLostStub = "a process of this model has stopped answering; try again";

struct Stub {
  pid_t process;
  ModelVersion model;
};

struct Stubs {
  std::mutex mutex;
  std::map<Instance*, Stub> by_instance;
};

// Never destroyed, since Triton's threads may still run while the process exits.
Stubs& stubs() {
  static Stubs& only = *new Stubs;
  return only;
}

thread_local Instance* initialising = nullptr;
thread_local Instance* executing = nullptr;
thread_local bool is_fenced = false;
thread_local int probes = 0;
// The current execution's response factories. Each one keeps its model from unloading.
thread_local std::vector<ResponseFactory*> factories;

ModelVersion model_of(Instance* instance) {
  BackendModel* model = nullptr;
  const char* name = nullptr;
  uint64_t version = 0;
  call_checked("TRITONBACKEND_ModelInstanceModel", instance, &model);
  call_checked("TRITONBACKEND_ModelName", model, &name);
  call_checked("TRITONBACKEND_ModelVersion", model, &version);
  return {name, static_cast<int64_t>(version)};
}

bool means_giving_up(const char* message) {
  return (std::strstr(message, "Stub process") && std::strstr(message, "is not healthy.")) ||
         std::strstr(message, "Failed to obtain the health mutex");
}

// The backend reaps a stub only when its model unloads, so until then the id is not reused.
void kill_stub_of(Instance* instance) {
  std::unique_lock lock(stubs().mutex);
  const auto found = stubs().by_instance.find(instance);
  if (found == stubs().by_instance.end()) return;
  const Stub stub = found->second;
  lock.unlock();
  log_error(concat("model '", stub.model.name, "': process ", stub.process, " stopped answering"));
  kill(stub.process, SIGKILL);
  siginfo_t ended{};
  while (waitid(P_PID, stub.process, &ended, WEXITED | WNOWAIT) != 0 && errno == EINTR) {
  }
}

}  // namespace

ReadinessProbe::ReadinessProbe() { ++probes; }
ReadinessProbe::~ReadinessProbe() { --probes; }

std::vector<ModelVersion> versions_with_a_lost_stub() {
  std::vector<ModelVersion> versions;
  const std::lock_guard lock(stubs().mutex);
  auto& all = stubs().by_instance;
  for (auto entry = all.begin(); entry != all.end();) {
    siginfo_t ended{};
    if (waitid(P_PID, entry->second.process, &ended, WEXITED | WNOHANG | WNOWAIT) != 0) {
      entry = all.erase(entry);  // The backend has unloaded the instance and reaped its stub.
      continue;
    }
    if (ended.si_pid != 0) versions.push_back(entry->second.model);
    ++entry;
  }
  return versions;
}

extern "C" {

// The Python backend calls this just before it starts the instance's stub.
HOTROW_API Failure* TRITONBACKEND_ModelInstanceSetState(Instance* instance, void* state) {
  initialising = instance;
  executing = nullptr;
  note_instance_is_ready(instance);
  return ORIGINAL(TRITONBACKEND_ModelInstanceSetState)(instance, state);
}

HOTROW_API pid_t fork() noexcept {
  static const auto original = ORIGINAL(fork);
  const pid_t child = original();
  if (Instance* instance = std::exchange(initialising, nullptr); instance && child > 0) {
    Stub stub{child, model_of(instance)};
    const std::lock_guard lock(stubs().mutex);
    stubs().by_instance.insert_or_assign(instance, std::move(stub));
  }
  return child;
}

// To a probe, every stub seems to be running. health.cpp reports those that are not.
HOTROW_API pid_t waitpid(pid_t process, int* status, int options) {
  return probes > 0 && (options & WNOHANG) ? 0 : wait4(process, status, options, nullptr);
}

// Every execution begins with this call, and Triton fails the requests if it does.
HOTROW_API Failure* TRITONBACKEND_ModelInstanceState(Instance* instance, void** state) {
  static const auto original = ORIGINAL(TRITONBACKEND_ModelInstanceState);
  if (probes > 0) return original(instance, state);
  if (is_fenced && instance == executing) return unavailable(kLostStub);
  executing = instance;
  is_fenced = false;
  factories.clear();
  note_execution(instance);
  return original(instance, state);
}

HOTROW_API Failure* TRITONBACKEND_ResponseFactoryNew(ResponseFactory** factory, Request* request) {
  static const auto original = ORIGINAL(TRITONBACKEND_ResponseFactoryNew);
  Failure* failure = original(factory, request);
  if (!failure && executing) factories.push_back(*factory);
  return failure;
}

HOTROW_API Failure* TRITONSERVER_ErrorNew(int code, const char* message) {
  static const auto original = ORIGINAL(TRITONSERVER_ErrorNew);
  if (!executing) return original(code_for_caller(code, message), message);
  if (!means_giving_up(message)) return original(code, message);
  kill_stub_of(executing);
  is_fenced = true;
  // The backend frees them only after a reply, so the old version would never finish unloading.
  // Other people's models may share them with another thread, and `hotrow serve` has none of those.
  for (ResponseFactory* factory : std::exchange(factories, {})) {
    if (control_socket()) call<Failure*>("TRITONBACKEND_ResponseFactoryDelete", factory);
  }
  return original(kUnavailableCode, kLostStub);
}

// Triton removes the name of a stub's shared memory only at an orderly exit. Once the stub has
// opened it too, nobody needs the name, and without it the memory cannot outlive a crash.
HOTROW_API int shm_open(const char* name, int flags, mode_t mode) {
  static const auto original = ORIGINAL(shm_open);
  const int descriptor = original(name, flags, mode);
  const bool is_stub =
      std::strcmp(program_invocation_short_name, "triton_python_backend_stub") == 0;
  if (descriptor >= 0 && is_stub && std::strstr(name, "triton_python_backend_shm_region_")) {
    shm_unlink(name);
  }
  return descriptor;
}

}  // extern "C"
}  // namespace hotrow::triton
