// Lets `hotrow serve` alone load and unload models, over a socket that Triton inherits from it.
//
// Whoever can load a model can run code in the server. Triton's --http-restricted-api and
// --grpc-restricted-protocol cannot guard that for us: their secret is on the command line, which
// every local user can read, and they also close the model index, which clients need. A load over
// HTTP would also block one of the threads that answer requests until it had finished.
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

Failure* refusal() { return unavailable("not allowed here; use `hotrow models` on the server"); }

}  // namespace

extern "C" {

HOTROW_API Failure* TRITONSERVER_ServerLoadModel(Server* server, const char* model) {
  if (control_socket()) return refusal();
  return ORIGINAL(TRITONSERVER_ServerLoadModel)(server, model);
}

HOTROW_API Failure* TRITONSERVER_ServerUnloadModel(Server* server, const char* model) {
  if (control_socket()) return refusal();
  return ORIGINAL(TRITONSERVER_ServerUnloadModel)(server, model);
}

HOTROW_API Failure* TRITONSERVER_ServerUnloadModelAndDependents(Server* server, const char* model) {
  if (control_socket()) return refusal();
  return ORIGINAL(TRITONSERVER_ServerUnloadModelAndDependents)(server, model);
}

HOTROW_API Failure* TRITONSERVER_ServerLoadModelWithParameters(Server* server, const char* model,
                                                               const Parameter** parameters,
                                                               uint64_t count) {
  if (control_socket()) return refusal();
  return ORIGINAL(TRITONSERVER_ServerLoadModelWithParameters)(server, model, parameters, count);
}

}  // extern "C"

namespace {

nlohmann::json perform(Server* server, const std::string& action, const char* model) {
  if (action == "index") {
    Message* index = nullptr;
    call_checked("TRITONSERVER_ServerModelIndex", server, uint32_t{0}, &index);
    return nlohmann::json::parse(text_of(index), nullptr, false);
  }
  if (action == "health") {
    nlohmann::json broken = nlohmann::json::array();
    for (const ModelVersion& each : broken_versions(server)) broken.push_back(each.name);
    return {{"broken_models", broken}, {"gpu_fault", gpu_fault()}};
  }
  if (action == "ready" || action == "unready") {
    mark_ready(model, action == "ready");
    return nullptr;
  }
  const auto load = ORIGINAL(TRITONSERVER_ServerLoadModelWithParameters);
  const auto unload = ORIGINAL(TRITONSERVER_ServerUnloadModel);
  check(action == "load" ? load(server, model, nullptr, 0) : unload(server, model));
  malloc_trim(0);  // Returns the pages that the last version's threads have freed.
  return nullptr;
}

// A command is a line with an action and a model's name. Its answer is a line of JSON.
void serve_commands(Server* server, int socket) {
  FILE* commands = fdopen(socket, "r");
  if (!commands) return;
  // Newer glibc takes every stream's lock at exit, and would wait for this reader for good.
  __fsetlocking(commands, FSETLOCKING_BYCALLER);
  char action[16], model[256];
  while (std::fscanf(commands, "%15s %255s", action, model) == 2) {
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
  // Each malloc arena keeps some megabytes that malloc_trim never returns. glibc would make eight
  // arenas for each core, and the threads of every new model version would dirty more of them.
  if (!std::getenv("MALLOC_ARENA_MAX")) mallopt(M_ARENA_MAX, kArenas);
  const int socket = control_socket() ? std::atoi(control_socket()) : -1;
  fcntl(socket, F_SETFD, FD_CLOEXEC);  // The Python backend's processes are not to inherit it.
  Failure* failure = ORIGINAL(TRITONSERVER_ServerNew)(server, options);
  if (!failure && socket >= 0) std::thread(serve_commands, *server, socket).detach();
  return failure;
}

}  // namespace hotrow::triton
