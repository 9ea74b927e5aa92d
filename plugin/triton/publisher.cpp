#include "triton/publisher.h"

#include <chrono>
#include <condition_variable>
#include <list>
#include <set>
#include <thread>

#include "core/base/log.h"
#include "triton/series.h"

namespace hotrow::triton {
namespace {

constexpr std::chrono::seconds kPublishInterval{1};

class Publisher {
 public:
  // It is made after Triton's registry and the CUDA runtime, so at exit it stops before they go.
  ~Publisher() {
    {
      const std::lock_guard lock(mutex_);
      stopping_ = true;
    }
    wake_.notify_one();
    thread_.join();
  }

  // A request may call this, so it does not wait for a round that is under way.
  void add(Meter meter) {
    {
      const std::lock_guard lock(mutex_);
      added_.push_back(std::move(meter));
    }
    wake_.notify_one();
  }

 private:
  using Key = std::pair<const Metric*, Labels>;

  void run() {
    std::unique_lock lock(mutex_);
    while (true) {
      wake_.wait_for(lock, kPublishInterval, [&] { return stopping_ || !added_.empty(); });
      if (stopping_) return;
      meters_.splice(meters_.end(), added_);
      lock.unlock();
      publish_round();
      lock.lock();
    }
  }

  void publish_round() {
    Measurements measurements;
    meters_.remove_if([&](Meter& meter) {
      try {
        return !meter(measurements);
      } catch (const std::exception& error) {
        warn_once(error.what());
        return false;
      }
    });
    std::map<Key, double> levels;
    for (const Measurement& measurement : measurements) {
      if (measurement.metric->kind == MetricKind::kGauge) {
        double& level =
            levels.try_emplace({measurement.metric, measurement.labels}, measurement.value)
                .first->second;
        if ((measurement.value < level) == measurement.metric->shows_lowest)
          level = measurement.value;
        continue;
      }
      try {
        accumulate(measurement);
      } catch (const std::exception& error) {
        warn_once(error.what());
      }
    }
    set_gauges(levels);
  }

  void accumulate(const Measurement& measurement) {
    const Metric& metric = *measurement.metric;
    Series*& series = totals_[{&metric, measurement.labels}];
    if (!series) series = new_series(metric, measurement.labels);
    const auto add = find_function<Failure*, Series*, double>(
        metric.bounds ? "TRITONSERVER_MetricObserve" : "TRITONSERVER_MetricIncrement");
    for (uint64_t i = 0; i < measurement.times; ++i) check(add(series, measurement.value));
  }

  void set_gauges(const std::map<Key, double>& levels) {
    for (auto gauge = gauges_.begin(); gauge != gauges_.end();) {
      gauge = levels.count(gauge->first) ? std::next(gauge) : gauges_.erase(gauge);
    }
    for (const auto& [key, value] : levels) {
      const auto& [metric, labels] = key;
      gauges_.try_emplace(key, metric->name, metric->description, labels, value)
          .first->second.set(value);
    }
  }

  void warn_once(const std::string& problem) {
    if (problems_.insert(problem).second) log_warning("cannot publish a metric: " + problem);
  }

  std::mutex mutex_;
  std::condition_variable wake_;
  bool stopping_ = false;
  std::list<Meter> added_;

  // Only the thread uses these.
  std::list<Meter> meters_;
  std::map<Key, Series*> totals_;
  std::map<Key, Gauge> gauges_;
  std::set<std::string> problems_;

  std::thread thread_{[this] { run(); }};
};

}  // namespace

void keep_publishing(Meter meter) {
  if (!has_metrics()) return;
  static Publisher publisher;
  publisher.add(std::move(meter));
}

}  // namespace hotrow::triton
