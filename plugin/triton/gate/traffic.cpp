#include "triton/gate/traffic.h"

#include <cstring>
#include <map>

#include "core/base/float_bits.h"
#include "core/base/log.h"
#include "triton/publisher.h"
#include "triton/series.h"

namespace hotrow::triton {
namespace {

// However busy a model is, it gives at most this many scores of each output in each interval.
constexpr std::chrono::milliseconds kSampleInterval{1};
constexpr uint64_t kScoresPerSample = 16;

constexpr int kBoolType = 1, kFp16Type = 10, kFp32Type = 11, kFp64Type = 12;
constexpr int kInGpuMemory = 2;

std::vector<double> batch_bounds() {
  std::vector<double> bounds;
  for (int power = 0; power <= 16; ++power) bounds.push_back(1 << power);
  return bounds;
}

// These resolve probabilities, small ones included, as well as logits and ratings.
std::vector<double> score_bounds() {
  return {-100,    -20,  -10,    -7,     -5,    -4,    -3,    -2,   -1.5, -1,   -0.5, -0.2,
          -0.0001, 0,    0.0001, 0.0003, 0.001, 0.002, 0.005, 0.01, 0.02, 0.03, 0.05, 0.075,
          0.1,     0.15, 0.2,    0.25,   0.3,   0.4,   0.5,   0.6,  0.7,  0.8,  0.9,  0.95,
          0.99,    1,    1.5,    2,      3,     4,     5,     7,    10,   20,   100};
}

constexpr Metric kRequestSeconds{MetricKind::kHistogram, "hotrow_request_seconds",
                                 "Time of answered requests, by stage", latency_bounds};
constexpr Metric kBatchSize{MetricKind::kHistogram, "hotrow_batch_size",
                            "Rows in a batch, or requests if the model has no batch axis",
                            batch_bounds};
constexpr Metric kScore{MetricKind::kHistogram, "hotrow_score", "A sample of an output's values",
                        score_bounds};
constexpr Metric kNotFinite{MetricKind::kCounter, "hotrow_scores_not_finite_total",
                            "Sampled values that were NaN or infinite"};
constexpr Metric kUnknownItems{MetricKind::kCounter, "hotrow_unknown_items_total",
                               "Candidates that the catalogue lacks"};

struct AllTraffic {
  std::mutex mutex;
  std::map<std::string, Traffic, std::less<>> by_model;
};

// Never destroyed, since requests may still end while the process exits.
AllTraffic& all_traffic() {
  static AllTraffic& only = *new AllTraffic;
  return only;
}

double in_seconds(Traffic::Clock::duration time) {
  return std::chrono::duration<double>(time).count();
}

// A caller's shared memory need not be aligned.
template <typename Value>
Value load_at(const void* data, uint64_t position) {
  Value value;
  std::memcpy(&value, static_cast<const char*>(data) + position * sizeof value, sizeof value);
  return value;
}

// A text model's batches are those of its step MODEL.VERSION.model.
std::string_view model_of_step(std::string_view name) {
  const size_t first = name.find('.');
  if (first == name.npos || name.substr(name.rfind('.')) != ".model") return name;
  return name.substr(0, first);
}

}  // namespace

// One output of a reply. A backend's response is the same object that the server's calls take.
struct Traffic::Output {
  Output(Response* response, uint32_t index) {
    static const auto describe =
        find_function<Failure*, Response*, uint32_t, const char**, int*, const int64_t**, uint64_t*,
                      const void**, size_t*, int*, int64_t*, void**>(
            "TRITONSERVER_InferenceResponseOutput");
    const int64_t* shape = nullptr;
    uint64_t rank = 0;
    int memory = 0;
    int64_t device = 0;
    void* owner = nullptr;
    check(describe(response, index, &name, &type, &shape, &rank, &data, &bytes, &memory, &device,
                   &owner));
    if (memory == kInGpuMemory || !data) bytes = 0;
  }

  uint64_t float_count() const {
    if (type == kFp16Type) return bytes / 2;
    if (type == kFp32Type) return bytes / 4;
    return type == kFp64Type ? bytes / 8 : 0;
  }

  double float_at(uint64_t position) const {
    if (type == kFp16Type) return from_fp16(load_at<uint16_t>(data, position));
    return type == kFp32Type ? load_at<float>(data, position) : load_at<double>(data, position);
  }

  const char* name = nullptr;
  int type = 0;
  const void* data = nullptr;
  size_t bytes = 0;
};

Traffic::Scores::Scores(std::string name) : output(std::move(name)), finite(score_bounds()) {}

Traffic::Traffic(std::string model)
    : model_(std::move(model)),
      queue_(latency_bounds()),
      compute_(latency_bounds()),
      reply_(latency_bounds()),
      total_(latency_bounds()),
      batch_sizes_(batch_bounds()) {}

Traffic& Traffic::start(const std::string& model, Replies replies) {
  std::unique_lock lock(all_traffic().mutex);
  const auto [entry, is_new] = all_traffic().by_model.try_emplace(model, model);
  lock.unlock();
  Traffic& traffic = entry->second;
  traffic.replies_ = replies;
  if (is_new) {
    count_refusal(model, 0);  // A rate needs a sample from before the first refusal.
    keep_publishing([&traffic](Measurements& out) {
      traffic.read(out);
      return true;
    });
  }
  return traffic;
}

Traffic* Traffic::find(std::string_view model) {
  // A backend's thread works for one model, so it takes the lock only once.
  thread_local Traffic* last = nullptr;
  if (last && last->model_ == model) return last;
  const std::lock_guard lock(all_traffic().mutex);
  const auto found = all_traffic().by_model.find(model);
  return last = found == all_traffic().by_model.end() ? nullptr : &found->second;
}

void Traffic::observe_stages(Clock::time_point arrival, Clock::time_point start,
                             Clock::time_point compute_end, Clock::time_point end) {
  queue_.histogram.observe(in_seconds(start - arrival));
  compute_.histogram.observe(in_seconds(compute_end - start));
  reply_.histogram.observe(in_seconds(end - compute_end));
  observe_total(end - arrival);
}

void Traffic::observe_total(Clock::duration elapsed) {
  total_.histogram.observe(in_seconds(elapsed));
}

bool Traffic::is_time_to_sample() {
  const Clock::duration now = Clock::now().time_since_epoch();
  if (now.count() < next_sample_.load(std::memory_order_relaxed)) return false;
  next_sample_.store((now + kSampleInterval).count(), std::memory_order_relaxed);
  return true;
}

void Traffic::observe_reply(Response* response) {
  static const auto count_outputs =
      find_function<Failure*, Response*, uint32_t*>("TRITONSERVER_InferenceResponseOutputCount");
  const Replies replies = replies_.load(std::memory_order_relaxed);
  std::unique_lock sampling(scores_mutex_, std::defer_lock);
  const bool is_sampled = replies.have_scores && is_time_to_sample() && sampling.try_lock();
  if (!is_sampled && !replies.mark_unknown_items) return;
  uint32_t count = 0;
  check(count_outputs(response, &count));
  for (uint32_t i = 0; i < count; ++i) {
    const Output output(response, i);
    if (is_sampled && output.float_count() > 0) sample(output);
    if (replies.mark_unknown_items && output.type == kBoolType &&
        std::strcmp(output.name, "item_found") == 0) {
      const auto* flags = static_cast<const uint8_t*>(output.data);
      unknown_items_.fetch_add(std::count(flags, flags + output.bytes, 0),
                               std::memory_order_relaxed);
    }
  }
}

// This is stratified sampling, since candidates often arrive in the order of an earlier ranking.
void Traffic::sample(const Output& output) {
  auto scores = std::find_if(scores_.begin(), scores_.end(),
                             [&](const Scores& each) { return each.output == output.name; });
  if (scores == scores_.end()) scores = scores_.emplace(scores, output.name);
  const uint64_t count = output.float_count(), taken = std::min(count, kScoresPerSample);
  for (uint64_t i = 0; i < taken; ++i) {
    const uint64_t first = i * count / taken, size = (i + 1) * count / taken - first;
    const double value = output.float_at(first + random_() % size);
    if (std::isfinite(value)) {
      scores->finite.histogram.observe(value);
    } else {
      ++scores->others;
    }
  }
}

void Traffic::read(Measurements& out) {
  const Labels labels{{"model", model_}};
  for (const auto& [stage, times] : {std::pair{"queue", &queue_}, std::pair{"compute", &compute_},
                                     std::pair{"reply", &reply_}, std::pair{"total", &total_}}) {
    read_histogram(kRequestSeconds, {labels[0], {"stage", stage}}, times->histogram,
                   times->published, out);
  }
  read_histogram(kBatchSize, labels, batch_sizes_.histogram, batch_sizes_.published, out);
  if (replies_.load().mark_unknown_items) {
    read_counter(kUnknownItems, labels, unknown_items_, unknown_items_published_, out);
  }
  const std::lock_guard lock(scores_mutex_);
  for (Scores& scores : scores_) {
    const Labels of_output{labels[0], {"output", scores.output}};
    read_histogram(kScore, of_output, scores.finite.histogram, scores.finite.published, out);
    read_counter(kNotFinite, of_output, scores.others, scores.others_published, out);
  }
}

extern "C" {

HOTROW_API Failure* TRITONBACKEND_ModelInstanceReportBatchStatistics(Instance* instance,
                                                                     uint64_t size, uint64_t start,
                                                                     uint64_t compute_start,
                                                                     uint64_t compute_end,
                                                                     uint64_t end) {
  static const auto next = ORIGINAL(TRITONBACKEND_ModelInstanceReportBatchStatistics);
  try {
    static const auto model_of_instance =
        find_function<Failure*, Instance*, BackendModel**>("TRITONBACKEND_ModelInstanceModel");
    static const auto name_of =
        find_function<Failure*, BackendModel*, const char**>("TRITONBACKEND_ModelName");
    BackendModel* model = nullptr;
    const char* name = nullptr;
    check(model_of_instance(instance, &model));
    check(name_of(model, &name));
    if (Traffic* traffic = Traffic::find(model_of_step(name))) traffic->observe_batch(size);
  } catch (const std::exception& error) {
    log_error(concat("cannot measure a batch: ", error.what()));
  }
  return next(instance, size, start, compute_start, compute_end, end);
}

HOTROW_API Failure* TRITONBACKEND_ResponseSend(Response* response, uint32_t flags,
                                               Failure* failure) {
  static const auto next = ORIGINAL(TRITONBACKEND_ResponseSend);
  if (Failure* refusal = finish_engine_reply(response, failure != nullptr)) {
    Failure* result = next(response, flags, refusal);
    call<void>("TRITONSERVER_ErrorDelete", refusal);
    return result;
  }
  try {
    static const auto model_of_response =
        find_function<Failure*, Response*, const char**, int64_t*>(
            "TRITONSERVER_InferenceResponseModel");
    if (response && !failure) {
      const char* name = nullptr;
      int64_t version = 0;
      check(model_of_response(response, &name, &version));
      if (Traffic* traffic = Traffic::find(name)) traffic->observe_reply(response);
    }
  } catch (const std::exception& error) {
    log_error(concat("cannot measure a reply: ", error.what()));
  }
  return next(response, flags, failure);
}

}  // extern "C"
}  // namespace hotrow::triton
