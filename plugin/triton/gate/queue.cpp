// Bounds the queue of a model that another backend than ours runs, and refuses the rest at once.
// The parameter `max_queue` limits the requests that it holds, and `max_wait_ms` how long the next
// one may expect to wait. libtriton_hotrow.so has its own queue. The ticket that a request gets
// here also holds the time of its arrival, from which its latency is measured under every backend.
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
#include "triton/gate/traffic.h"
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

// What a model's configuration asks of the gate. Other people's models ask for nothing.
struct Policy {
  std::optional<Limits> limits;
  Traffic* traffic = nullptr;
  bool is_ensemble = false;
};

struct Model : Policy {
  Clock::time_point policy_expires;
  std::multiset<Clock::time_point> arrivals;  // Of the requests that it holds.
};

struct Ticket {
  std::string model_name;
  Model* admitted_to = nullptr;
  std::multiset<Clock::time_point>::iterator arrival{};
  Release release = nullptr;
  // These are set while Triton holds the request.
  Traffic* traffic = nullptr;
  bool is_for_ensemble = false;
  Clock::time_point arrived{};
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

Policy read_policy(Server* server, const std::string& name) noexcept {
  constexpr int64_t kLatestVersion = -1;
  constexpr uint32_t kConfigFormat = 1;
  try {
    Message* message = nullptr;
    call_checked("TRITONSERVER_ServerModelConfig", server, name.c_str(), kLatestVersion,
                 kConfigFormat, &message);
    const auto config = nlohmann::json::parse(text_of(message));
    const nlohmann::json& parameters = config.at("parameters");
    const auto number = [&](const char* key) {
      return std::stoull(parameters.at(key).at("string_value").get<std::string>());
    };
    const Limits limits{number("max_queue"), std::chrono::milliseconds(number("max_wait_ms"))};
    // Our backend counts unknown items itself, even if the caller does not ask for that output.
    const bool is_native = config.at("backend") == "hotrow";
    Traffic& traffic = Traffic::start(
        name, {parameters.contains("bundle_id"), !is_native && parameters.contains("item_key")});
    return {is_native ? std::nullopt : std::optional(limits), &traffic,
            config.at("platform") == "ensemble"};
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
  if (now >= model.policy_expires) {
    // Triton takes locks of its own to answer, and may hold them while it releases a request.
    lock.unlock();
    const Policy policy = read_policy(server, ticket.model_name);
    lock.lock();
    static_cast<Policy&>(model) = policy;
    model.policy_expires = now + kLimitLifetime;
  }
  ticket.traffic = model.traffic;
  ticket.is_for_ensemble = model.is_ensemble;
  ticket.arrived = now;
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
  if (flags & kReleasedForGood) {
    leave(ticket);
    // No backend reports an ensemble's times.
    if (ticket.is_for_ensemble) ticket.traffic->observe_total(Clock::now() - ticket.arrived);
  }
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

HOTROW_API Failure* TRITONBACKEND_ModelInstanceReportStatistics(
    Instance* instance, Request* request, bool succeeded, uint64_t start, uint64_t compute_start,
    uint64_t compute_end, uint64_t end) {
  static const auto next = ORIGINAL(TRITONBACKEND_ModelInstanceReportStatistics);
  std::unique_lock lock(gate().mutex);
  // Triton's own requests, such as those for warming up, have no ticket.
  const auto found = gate().tickets.find(request);
  Traffic* traffic = found == gate().tickets.end() ? nullptr : found->second.traffic;
  const Clock::time_point arrival = traffic ? found->second.arrived : Clock::time_point{};
  lock.unlock();
  if (traffic && succeeded) {
    const auto at = [](uint64_t time) { return Clock::time_point(std::chrono::nanoseconds(time)); };
    traffic->observe_stages(arrival, at(start), at(compute_end), at(end));
  }
  return next(instance, request, succeeded, start, compute_start, compute_end, end);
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
