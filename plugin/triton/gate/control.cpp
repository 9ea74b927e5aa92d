// Lets `hotrow serve` alone load and unload models, over a socket that Triton inherits from it.
//
// Triton's own way is open to anyone who can reach its port, who could then upload code to run. It
// also holds up one of the threads that answer requests for as long as a load takes.
#include <fcntl.h>
#include <malloc.h>
#include <stdio_ext.h>
#include <sys/socket.h>

#include <cstdio>
#include <cstdlib>
#include <nlohmann/json.hpp>
#include <thread>

#include "triton/gate/gate.h"

namespace hotrow::triton {
namespace {

constexpr int kArenas = 8;

const char* control_socket() { return std::getenv("HOTROW_CONTROL_SOCKET"); }

Failure* refusal() { return unavailable("not allowed here; use `hotrow models` on the server"); }

}  // namespace

extern "C" {

HOTROW_API Failure* TRITONSERVER_ServerLoadModel(Server* server, const char* model) {
  if (control_socket()) return refusal();
  return TRITONS(TRITONSERVER_ServerLoadModel)(server, model);
}

HOTROW_API Failure* TRITONSERVER_ServerUnloadModel(Server* server, const char* model) {
  if (control_socket()) return refusal();
  return TRITONS(TRITONSERVER_ServerUnloadModel)(server, model);
}

HOTROW_API Failure* TRITONSERVER_ServerUnloadModelAndDependents(Server* server, const char* model) {
  if (control_socket()) return refusal();
  return TRITONS(TRITONSERVER_ServerUnloadModelAndDependents)(server, model);
}

HOTROW_API Failure* TRITONSERVER_ServerLoadModelWithParameters(Server* server, const char* model,
                                                               const Parameter** parameters,
                                                               uint64_t count) {
  if (control_socket()) return refusal();
  return TRITONS(TRITONSERVER_ServerLoadModelWithParameters)(server, model, parameters, count);
}

}  // extern "C"

namespace {

nlohmann::json perform(Server* server, const std::string& action, const char* model) {
  if (action == "index") {
    Message* index = nullptr;
    call_checked("TRITONSERVER_ServerModelIndex", server, uint32_t{0}, &index);
    return nlohmann::json::parse(text_of(index), nullptr, false);
  }
  const auto load = TRITONS(TRITONSERVER_ServerLoadModelWithParameters);
  const auto unload = TRITONS(TRITONSERVER_ServerUnloadModel);
  check(action == "load" ? load(server, model, nullptr, 0) : unload(server, model));
  malloc_trim(0);  // Returns the pages that the last version's threads have freed.
  return nullptr;
}

// Each line is an action and a model's name, and gets one line of JSON.
void take_orders(Server* server, int socket) {
  FILE* orders = fdopen(socket, "r");
  if (!orders) return;
  // Newer glibc takes every stream's lock at exit, and would wait for this reader for good.
  __fsetlocking(orders, FSETLOCKING_BYCALLER);
  char action[16], model[256];
  while (std::fscanf(orders, "%15s %255s", action, model) == 2) {
    nlohmann::json answer;
    try {
      answer["result"] = perform(server, action, model);
    } catch (const std::exception& error) {
      answer = {{"error", error.what()}};
    }
    const std::string line =
        answer.dump(-1, ' ', true, nlohmann::json::error_handler_t::replace) + '\n';
    if (send(socket, line.data(), line.size(), MSG_NOSIGNAL) < 0) return;
  }
}

}  // namespace

extern "C" HOTROW_API Failure* TRITONSERVER_ServerNew(Server** server, void* options) {
  // An arena keeps some megabytes that no trim returns, and each version's threads move on to
  // others, of which glibc would make eight for each core.
  if (!std::getenv("MALLOC_ARENA_MAX")) mallopt(M_ARENA_MAX, kArenas);
  const int socket = control_socket() ? std::atoi(control_socket()) : -1;
  fcntl(socket, F_SETFD, FD_CLOEXEC);  // The Python backend's processes are not to inherit it.
  Failure* failure = TRITONS(TRITONSERVER_ServerNew)(server, options);
  if (!failure && socket >= 0) std::thread(take_orders, *server, socket).detach();
  return failure;
}

}  // namespace hotrow::triton
