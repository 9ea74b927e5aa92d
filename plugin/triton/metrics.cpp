#include "triton/metrics.h"

#include <sys/stat.h>

#include <ctime>
#include <fstream>
#include <list>

#include "core/lookup/release_follower.h"
#include "triton/series.h"

#ifdef HOTROW_WITH_CUDA
#include "cuda/cache/cache.h"
#endif

namespace hotrow::triton {
namespace {

constexpr MetricKind kCounter = MetricKind::kCounter, kGauge = MetricKind::kGauge;

constexpr Metric kCacheCounters[] = {
    {kCounter, "hotrow_cache_hits_total", "Keys answered from GPU memory"},
    {kCounter, "hotrow_cache_misses_total", "Stored keys answered from host memory"},
    {kCounter, "hotrow_cache_absent_total", "Keys answered with the default row"},
    {kCounter, "hotrow_cache_admissions_total", "Rows copied into the cache"},
    {kCounter, "hotrow_cache_evictions_total", "Rows dropped from the cache"},
};
constexpr Metric kServedVersion{kGauge, "hotrow_served_version", "The version that replies carry"};
constexpr Metric kVersionAge{kGauge, "hotrow_version_age_seconds",
                             "Time since the served version was released", nullptr, true};
constexpr Metric kUpdateLag{kGauge, "hotrow_update_lag_seconds",
                            "How long the oldest version that is not served has waited"};
constexpr Metric kTableVersion{kGauge, "hotrow_table_version", "The version of the table's log"};
constexpr Metric kSpareRows{kGauge, "hotrow_spare_rows", "The most keys that an update may change",
                            nullptr, true};
constexpr Metric kKeys{kCounter, "hotrow_keys_total", "Keys looked up, on any device"};
constexpr Metric kAbsentKeys{kCounter, "hotrow_absent_keys_total",
                             "Keys answered with the default row, on any device"};
constexpr Metric kStoreKeys{kCounter, "hotrow_store_keys_total",
                            "Keys that host memory lacked, and the store answered"};
constexpr Metric kStoreErrors{kCounter, "hotrow_store_errors_total",
                              "Reads of the store that failed"};
constexpr Metric kStoreSeconds{MetricKind::kHistogram, "hotrow_store_seconds",
                               "Time of a read of the store", latency_bounds};
constexpr Metric kKafkaUp{kGauge, "hotrow_kafka_up", "1 if the brokers answer the store"};
constexpr Metric kKafkaLag{kGauge, "hotrow_kafka_lag_messages",
                           "Messages in the table's topic that its log lacks"};

// The store reports every second, and waits a few more for brokers that do not answer.
constexpr double kLagLifetimeSeconds = 15;

// Version 0 is as old as the table's files. Without files, it dates from the load.
double time_of_files(const TableConfig& config) {
  struct stat status;
  return stat((config.folder + "/key").c_str(), &status) == 0 ? status.st_mtime
                                                              : std::time(nullptr);
}

const std::string& triton_name(const TableConfig& config) {
  return config.served_as.empty() ? config.model : config.served_as;
}

class TableMeter {
 public:
  TableMeter(const TableConfig& config, const std::shared_ptr<HostTable>& table)
      : table_(table),
        labels_{{"model", triton_name(config)}, {"table", config.name}},
        topic_(concat("hps_et.", config.model, '.', config.name)),
        lag_path_(config.needs_store() ? store_socket(config) + ".lag" : ""),
        is_tiered_(config.is_tiered()),
        time_of_files_(time_of_files(config)) {
    Measurements before_serving;  // The table may have served a trial, or another model.
    read_counters(table->counters(), before_serving);
  }

  bool operator()(Measurements& out) {
    const auto table = table_.lock();
    if (!table) return false;
    read_progress(*table, out);
    read_counters(table->counters(), out);
    read_kafka_lag(out);
    return true;
  }

 private:
  void read_progress(const HostTable& table, Measurements& out) const {
    const TableProgress own = table.progress();
    out.push_back({&kTableVersion, labels_, static_cast<double>(own.version)});
    // A tiered table's updates go to its store, and need no spare rows.
    if (!is_tiered_) out.push_back({&kSpareRows, labels_, static_cast<double>(own.spare_rows)});
    const ModelProgress model = model_progress(table);
    const Labels of_model{labels_.front()};
    const double age = std::time(nullptr) - (model.time > 0 ? model.time : time_of_files_);
    out.push_back({&kServedVersion, of_model, static_cast<double>(model.version)});
    out.push_back({&kVersionAge, of_model, std::max(age, 0.0)});
    out.push_back({&kUpdateLag, of_model, std::max(model.lag_seconds, own.lag_seconds)});
  }

  void read_counters(const LookupCounters& now, Measurements& out) {
    read_counter(kKeys, labels_, now.keys, keys_, out);
    read_counter(kAbsentKeys, labels_, now.absent, absent_, out);
    if (!is_tiered_) return;
    read_counter(kStoreKeys, labels_, now.store_keys, store_keys_, out);
    read_counter(kStoreErrors, labels_, now.store_errors, store_errors_, out);
    read_histogram(kStoreSeconds, labels_, now.store_seconds, store_seconds_, out);
  }

  // plugin/stores/kafka_lag.py writes the file.
  void read_kafka_lag(Measurements& out) const {
    std::ifstream file(lag_path_);
    double written = 0, lag = 0;
    file >> written;
    for (std::string topic; file >> topic >> lag;) {
      if (topic != topic_) continue;
      const bool is_known = lag >= 0 && std::time(nullptr) - written < kLagLifetimeSeconds;
      out.push_back({&kKafkaUp, labels_, is_known ? 1.0 : 0.0});
      if (is_known) out.push_back({&kKafkaLag, labels_, lag});
    }
  }

  std::weak_ptr<HostTable> table_;
  Labels labels_;
  std::string topic_, lag_path_;
  bool is_tiered_;
  double time_of_files_;
  // The totals at the last measurement.
  uint64_t keys_ = 0, absent_ = 0, store_keys_ = 0, store_errors_ = 0;
  Histogram::Cursor store_seconds_;
};

Meter meter_of(CounterSource source) {
  return [source = std::move(source), seen = std::array<uint64_t, 5>{}, keys = uint64_t{0},
          absent = uint64_t{0}](Measurements& out) mutable {
    const auto alive = source.owner.lock();
    if (!alive) return false;
    const auto counts = source.read();
    Labels labels{{"model", source.model}, {"table", source.table}};
    read_counter(kKeys, labels, counts[0] + counts[1] + counts[2], keys, out);
    read_counter(kAbsentKeys, labels, counts[2], absent, out);
    labels.emplace_back("gpu", std::to_string(source.gpu));
    for (size_t i = 0; i < counts.size(); ++i) {
      read_counter(kCacheCounters[i], labels, counts[i], seen[i], out);
    }
    return true;
  };
}

bool is_first_to_publish(const std::weak_ptr<void>& owner, const std::string& model) {
  static std::mutex mutex;
  static auto& published = *new std::list<std::pair<std::weak_ptr<void>, std::string>>;
  if (!has_metrics()) return false;
  const std::lock_guard lock(mutex);
  published.remove_if([](const auto& each) { return each.first.expired(); });
  for (const auto& [known, user] : published) {
    if (user == model && !known.owner_before(owner) && !owner.owner_before(known)) return false;
  }
  published.emplace_back(owner, model);
  return true;
}

}  // namespace

Meter table_meter(const TableConfig& config, const std::shared_ptr<HostTable>& table) {
  return TableMeter(config, table);
}

void publish(const TableConfig& config, const std::shared_ptr<HostTable>& table) {
  if (is_first_to_publish(table, triton_name(config))) keep_publishing(table_meter(config, table));
}

void publish(CounterSource source) {
  if (is_first_to_publish(source.owner, source.model)) keep_publishing(meter_of(std::move(source)));
}

#ifdef HOTROW_WITH_CUDA
Meter cache_meter(const TableConfig& config, const std::shared_ptr<Cache>& cache) {
  return meter_of(
      {cache, triton_name(config), config.name, cache->device(), [read_from = cache.get()] {
         const CacheCounters now = read_from->counters();
         return std::array{now.hits, now.misses, now.absent, now.admissions, now.evictions};
       }});
}

void publish(const TableConfig& config, const std::shared_ptr<Cache>& cache) {
  if (is_first_to_publish(cache, triton_name(config))) keep_publishing(cache_meter(config, cache));
}
#endif

}  // namespace hotrow::triton
