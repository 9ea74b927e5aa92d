// Gives the wheel's Triton the readiness check of later releases. There, the thread that asks
// whether a model is ready enters the Python backend, which polls its stub and so reaps a dead one.
#include <dlfcn.h>
#include <sys/wait.h>

#include <atomic>
#include <cstdint>

#define NEXT(name) reinterpret_cast<decltype(&name)>(dlsym(RTLD_NEXT, #name))

static std::atomic<void*> latest_instance;

extern "C" {

void* TRITONBACKEND_ModelInstanceSetState(void* instance, void* state) {
  latest_instance = instance;
  return NEXT(TRITONBACKEND_ModelInstanceSetState)(instance, state);
}

void* TRITONSERVER_ServerModelIsReady(void* server, const char* model, int64_t version,
                                      bool* is_ready) {
  void* failure = NEXT(TRITONSERVER_ServerModelIsReady)(server, model, version, is_ready);
  if (failure || !*is_ready || !latest_instance) return failure;
  const auto state_of = reinterpret_cast<void* (*)(void*, void**)>(
      dlsym(RTLD_DEFAULT, "TRITONBACKEND_ModelInstanceState"));
  void* state = nullptr;
  *is_ready = !state_of(latest_instance, &state) && waitpid(-1, nullptr, WNOHANG) == 0;
  return nullptr;
}

}  // extern "C"
