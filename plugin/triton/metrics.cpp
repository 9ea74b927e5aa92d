#include "triton/metrics.h"

#include <chrono>
#include <condition_variable>
#include <list>
#include <map>
#include <mutex>
#include <thread>

#include "core/base/log.h"
#include "triton/series.h"

#ifdef HOTROW_WITH_CUDA
#include "cuda/cache/cache.h"
#endif

namespace hotrow::triton {
namespace {

constexpr std::chrono::seconds kInterval{1};
constexpr const char* kCounters[][2] = {
    {"hits", "Keys answered from GPU memory"},
    {"misses", "Stored keys answered from host memory"},
    {"absent", "Keys answered with the default row"},
    {"admissions", "Rows copied into the cache"},
    {"evictions", "Rows dropped from the cache"},
};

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

  void add(CounterSource source) {
    const std::lock_guard lock(mutex_);
    const auto owner = source.owner.lock();
    for (const Watched& known : watched_) {
      if (known.source.owner.lock() == owner) return;
    }
    watched_.push_back({std::move(source), {}});
  }

 private:
  struct Watched {
    CounterSource source;
    std::array<uint64_t, std::size(kCounters)> published;
  };

  void keep_publishing() {
    std::unique_lock lock(mutex_);
    while (!wake_.wait_for(lock, kInterval, [&] { return stopping_; })) {
      watched_.remove_if([&](Watched& watched) { return !publish_growth(watched); });
    }
  }

  // False once there is nothing more to read.
  bool publish_growth(Watched& watched) {
    const auto alive = watched.source.owner.lock();
    if (!alive) return false;
    try {
      const std::vector<Counter>& counters = counters_for(watched.source);
      const auto counts = watched.source.read();
      for (size_t i = 0; i < counts.size(); ++i) {
        if (counts[i] <= watched.published[i]) continue;
        counters[i].add(counts[i] - watched.published[i]);
        watched.published[i] = counts[i];
      }
      return true;
    } catch (const std::exception& error) {
      log_warning(
          concat("cannot publish the counters of ", watched.source.table, ": ", error.what()));
      return false;
    }
  }

  // A new version of a model goes on with the series of the old one.
  const std::vector<Counter>& counters_for(const CounterSource& source) {
    const Labels labels{
        {"model", source.model}, {"table", source.table}, {"gpu", std::to_string(source.gpu)}};
    std::vector<Counter>& counters = counters_[labels];
    while (counters.size() < std::size(kCounters)) {
      const auto& [name, description] = kCounters[counters.size()];
      counters.emplace_back(concat("hotrow_cache_", name, "_total"), description, labels);
    }
    return counters;
  }

  std::mutex mutex_;
  std::condition_variable wake_;
  bool stopping_ = false;
  std::list<Watched> watched_;
  std::map<Labels, std::vector<Counter>> counters_;
  std::thread thread_{[this] { keep_publishing(); }};
};

}  // namespace

void publish(CounterSource source) {
  if (!has_metrics()) return;
  static Publisher publisher;
  publisher.add(std::move(source));
}

#ifdef HOTROW_WITH_CUDA
void publish(const std::string& model, const std::string& table,
             const std::shared_ptr<Cache>& cache) {
  publish({cache, model, table, cache->device(), [read_from = cache.get()] {
             const CacheCounters now = read_from->counters();
             return std::array{now.hits, now.misses, now.absent, now.admissions, now.evictions};
           }});
}
#endif

}  // namespace hotrow::triton
