// Bounds the requests held by a model that has a `max_queue` parameter, and refuses the rest.
//
// Triton has a max_queue_size of its own, but with it set, nothing wakes the batcher when a busy
// instance becomes free: a waiting request then waits for the next arrival, or for half a second.
#include <chrono>
#include <map>
#include <mutex>
#include <nlohmann/json.hpp>
#include <optional>
#include <unordered_map>

#include "core/base/log.h"
#include "triton/gate/gate.h"

namespace hotrow::triton {
namespace {

using Clock = std::chrono::steady_clock;
using Release = void (*)(Request*, uint32_t flags, void* context);

constexpr uint32_t kReleasedForGood = 1;
constexpr uint64_t kUnlimited = UINT64_MAX;
// A new version's limit takes effect within this time.
constexpr std::chrono::seconds kLimitLifetime{1};

struct Model {
  uint64_t held = 0, limit = kUnlimited;
  Clock::time_point limit_expires;
  std::optional<Counter> refusals;
};

struct Ticket {
  std::string model_name;
  Model* admitted_to = nullptr;
  Release release = nullptr;
};

struct Gate {
  std::mutex mutex;
  std::map<std::string, Model> models;
  std::unordered_map<Request*, Ticket> tickets;
};

// Never destroyed, since requests may still end while the process exits.
Gate& gate() {
  static Gate& only = *new Gate;
  return only;
}

uint64_t read_limit(Server* server, const std::string& name) noexcept {
  constexpr int64_t kLatestVersion = -1;
  constexpr uint32_t kConfigFormat = 1;
  try {
    Message* message = nullptr;
    call_checked("TRITONSERVER_ServerModelConfig", server, name.c_str(), kLatestVersion,
                 kConfigFormat, &message);
    const auto config = nlohmann::json::parse(text_of(message));
    const auto& limit = config.at("parameters").at("max_queue").at("string_value");
    return std::stoull(limit.get<std::string>());
  } catch (const std::exception&) {
    return kUnlimited;
  }
}

// The reason for a refusal, or nothing if the request now counts as held.
std::string admit(Server* server, Request* request) {
  if (std::string fault = gpu_fault(); !fault.empty()) return fault;
  std::unique_lock lock(gate().mutex);
  Ticket& ticket = gate().tickets[request];
  Model& model = gate().models[ticket.model_name];
  if (const auto now = Clock::now(); now >= model.limit_expires) {
    // Triton takes locks of its own to answer, and may hold them while it releases a request.
    lock.unlock();
    const uint64_t limit = read_limit(server, ticket.model_name);
    lock.lock();
    model.limit = limit;
    model.limit_expires = now + kLimitLifetime;
  }
  if (model.held >= model.limit) {
    if (!model.refusals) {
      model.refusals.emplace("hotrow_requests_refused_total", "Requests refused for a full queue",
                             Labels{{"model", ticket.model_name}});
    }
    model.refusals->add(1);
    return concat("model '", ticket.model_name, "' is overloaded: its queue holds ", model.held,
                  " requests; try again");
  }
  ++model.held;
  ticket.admitted_to = &model;
  return "";
}

// The caller holds the lock.
void leave(Ticket& ticket) {
  if (ticket.admitted_to) --ticket.admitted_to->held;
  ticket.admitted_to = nullptr;
}

void on_release(Request* request, uint32_t flags, void* context) {
  std::unique_lock lock(gate().mutex);
  Ticket& ticket = gate().tickets[request];
  if (flags & kReleasedForGood) leave(ticket);
  const Release release = ticket.release;
  lock.unlock();
  release(request, flags, context);
}

}  // namespace

extern "C" {

HOTROW_API Failure* TRITONSERVER_InferenceRequestNew(Request** request, Server* server,
                                                     const char* model_name, int64_t version) {
  static const auto next = ORIGINAL(TRITONSERVER_InferenceRequestNew);
  Failure* failure = next(request, server, model_name, version);
  if (!failure) {
    const std::lock_guard lock(gate().mutex);
    gate().tickets[*request] = {model_name};
  }
  return failure;
}

HOTROW_API Failure* TRITONSERVER_InferenceRequestSetReleaseCallback(Request* request,
                                                                    Release release,
                                                                    void* context) {
  static const auto next = ORIGINAL(TRITONSERVER_InferenceRequestSetReleaseCallback);
  {
    const std::lock_guard lock(gate().mutex);
    gate().tickets[request].release = release;
  }
  return next(request, on_release, context);
}

HOTROW_API Failure* TRITONSERVER_ServerInferAsync(Server* server, Request* request, void* trace) {
  static const auto next = ORIGINAL(TRITONSERVER_ServerInferAsync);
  try {
    if (const std::string refusal = admit(server, request); !refusal.empty()) {
      return unavailable(refusal);
    }
  } catch (const std::exception& error) {
    log_error(concat("cannot bound the queue: ", error.what()));
  }
  Failure* failure = next(server, request, trace);
  if (failure) {  // Triton did not take the request, so it will not release it.
    const std::lock_guard lock(gate().mutex);
    leave(gate().tickets[request]);
  }
  return failure;
}

HOTROW_API Failure* TRITONSERVER_InferenceRequestDelete(Request* request) {
  static const auto next = ORIGINAL(TRITONSERVER_InferenceRequestDelete);
  {
    const std::lock_guard lock(gate().mutex);
    gate().tickets.erase(request);
  }
  return next(request);
}

}  // extern "C"
}  // namespace hotrow::triton
