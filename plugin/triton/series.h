// Series on Triton's metrics port.
#pragma once

#include <map>
#include <mutex>

#include "triton/api.h"
#include "triton/measurements.h"

namespace hotrow::triton {

struct Family;
struct Series;
struct SeriesArguments;

inline bool has_metrics() { return dlsym(RTLD_DEFAULT, "TRITONSERVER_MetricFamilyNew") != nullptr; }

inline Series* new_series(const Metric& metric, const Labels& labels) {
  constexpr int kTextParameter = 0;
  static std::mutex mutex;
  static auto& families = *new std::map<std::string, Family*>;
  const std::lock_guard lock(mutex);
  Family*& family = families[metric.name];
  if (!family) {
    call_checked("TRITONSERVER_MetricFamilyNew", &family, metric.kind, metric.name,
                 metric.description);
  }
  std::vector<Parameter*> made;
  for (const auto& [key, value] : labels) {
    made.push_back(
        call<Parameter*>("TRITONSERVER_ParameterNew", key.c_str(), kTextParameter, value.c_str()));
  }
  Series* series = nullptr;
  if (metric.bounds) {  // Triton has had histograms since 2.49.
    const std::vector<double> bounds = metric.bounds();
    SeriesArguments* arguments = nullptr;
    call_checked("TRITONSERVER_MetricArgsNew", &arguments);
    call_checked("TRITONSERVER_MetricArgsSetHistogram", arguments, bounds.data(),
                 uint64_t{bounds.size()});
    call_checked("TRITONSERVER_MetricNewWithArgs", &series, family, made.data(),
                 uint64_t{made.size()}, arguments);
    call_checked("TRITONSERVER_MetricArgsDelete", arguments);
  } else {
    call_checked("TRITONSERVER_MetricNew", &series, family, made.data(), uint64_t{made.size()});
  }
  for (Parameter* parameter : made) call<void>("TRITONSERVER_ParameterDelete", parameter);
  return series;
}

// A counter stays on the port for good, so that it never seems to go back.
class Counter {
 public:
  Counter(const std::string& name, const char* description, const Labels& labels)
      : series_(new_series({MetricKind::kCounter, name.c_str(), description}, labels)) {}

  // The function is found once, because dlsym takes the loader's lock.
  void add(double amount) const {
    static const auto increment =
        find_function<Failure*, Series*, double>("TRITONSERVER_MetricIncrement");
    check(increment(series_, amount));
  }

 private:
  Series* series_;
};

// A gauge is on the port for as long as it exists. If Triton's metrics are off, it does nothing.
class Gauge {
 public:
  Gauge(const std::string& name, const char* description, const Labels& labels, double value) {
    try {
      series_ = new_series({MetricKind::kGauge, name.c_str(), description}, labels);
    } catch (const Error&) {
      return;
    }
    set(value);
  }
  ~Gauge() {
    if (series_) call<Failure*>("TRITONSERVER_MetricDelete", series_);
  }
  Gauge(const Gauge&) = delete;
  Gauge& operator=(const Gauge&) = delete;

  void set(double value) const {
    static const auto assign = find_function<Failure*, Series*, double>("TRITONSERVER_MetricSet");
    if (series_) assign(series_, value);
  }

 private:
  Series* series_ = nullptr;
};

// Returns the counter that all versions of a model share, or null if Triton's metrics are off.
inline const Counter* model_counter(const std::string& name, const char* description,
                                    const std::string& model) {
  static std::mutex mutex;
  static auto& counters = *new std::map<std::pair<std::string, std::string>, Counter>;
  const std::lock_guard lock(mutex);
  try {
    return &counters.try_emplace({name, model}, name, description, Labels{{"model", model}})
                .first->second;
  } catch (const Error&) {
    return nullptr;
  }
}

// Counts requests that an overloaded model has refused.
inline void count_refusal(const std::string& model, double count = 1) {
  const char* description = "Requests refused for overload";
  if (const Counter* counter = model_counter("hotrow_requests_refused_total", description, model)) {
    counter->add(count);
  }
}

}  // namespace hotrow::triton
