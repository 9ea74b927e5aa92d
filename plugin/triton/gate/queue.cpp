// Bounds the queue of a model that another backend than ours runs, and refuses the rest at once.
// The parameter `max_queue` limits the requests that it holds, and `max_wait_ms` how long the next
// one may expect to wait. libtriton_hotrow.so has its own queue.
//
// Triton has a max_queue_size of its own, but with it set, nothing wakes the batcher when a busy
// instance becomes free: a waiting request then waits for the next arrival, or for half a second.
#include <chrono>
#include <map>
#include <mutex>
#include <nlohmann/json.hpp>
#include <optional>
#include <set>
#include <unordered_map>

#include "core/base/log.h"
#include "triton/gate/gate.h"
#include "triton/series.h"

namespace hotrow::triton {
namespace {

using Clock = std::chrono::steady_clock;
using Release = void (*)(Request*, uint32_t flags, void* context);

constexpr uint32_t kReleasedForGood = 1;
// A new version's limits take effect within this time.
constexpr std::chrono::seconds kLimitLifetime{1};

struct Limits {
  uint64_t requests;
  std::chrono::milliseconds wait;
};

struct Model {
  std::optional<Limits> limits;
  Clock::time_point limits_expire;
  std::multiset<Clock::time_point> arrivals;  // Of the requests that it holds.
};

struct Ticket {
  std::string model_name;
  Model* admitted_to = nullptr;
  std::multiset<Clock::time_point>::iterator arrival{};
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

std::optional<Limits> read_limits(Server* server, const std::string& name) noexcept {
  constexpr int64_t kLatestVersion = -1;
  constexpr uint32_t kConfigFormat = 1;
  try {
    Message* message = nullptr;
    call_checked("TRITONSERVER_ServerModelConfig", server, name.c_str(), kLatestVersion,
                 kConfigFormat, &message);
    const auto config = nlohmann::json::parse(text_of(message));
    if (config.at("backend") == "hotrow") return {};
    const auto number = [&](const char* key) {
      return std::stoull(config.at("parameters").at(key).at("string_value").get<std::string>());
    };
    return Limits{number("max_queue"), std::chrono::milliseconds(number("max_wait_ms"))};
  } catch (const std::exception&) {
    return {};
  }
}

// A queue is served in order, so a new request will wait about as long as the oldest has.
std::string why_full(const Model& model, Clock::time_point now) {
  // A model that holds only a few requests may be running them all, however long that takes.
  constexpr size_t kFewRequests = 8;
  const size_t held = model.arrivals.size();
  if (held >= model.limits->requests) return concat("its queue holds ", held, " requests");
  if (held <= kFewRequests || now - *model.arrivals.begin() <= model.limits->wait) return "";
  return concat("a request would wait for more than ", model.limits->wait.count(), " ms");
}

// The reason for a refusal, or nothing if the request now counts as held.
std::string admit(Server* server, Request* request) {
  if (std::string fault = gpu_fault(); !fault.empty()) return fault;
  std::unique_lock lock(gate().mutex);
  Ticket& ticket = gate().tickets[request];
  Model& model = gate().models[ticket.model_name];
  const Clock::time_point now = Clock::now();
  if (now >= model.limits_expire) {
    // Triton takes locks of its own to answer, and may hold them while it releases a request.
    lock.unlock();
    const std::optional<Limits> limits = read_limits(server, ticket.model_name);
    lock.lock();
    model.limits = limits;
    model.limits_expire = now + kLimitLifetime;
  }
  if (!model.limits) return "";
  if (const std::string why = why_full(model, now); !why.empty()) {
    count_refusal(ticket.model_name);
    return concat("model '", ticket.model_name, "' is overloaded: ", why, "; try again");
  }
  ticket.admitted_to = &model;
  ticket.arrival = model.arrivals.insert(model.arrivals.end(), now);
  return "";
}

// The caller holds the lock.
void leave(Ticket& ticket) {
  if (ticket.admitted_to) ticket.admitted_to->arrivals.erase(ticket.arrival);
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
