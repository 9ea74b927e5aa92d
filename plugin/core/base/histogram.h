// A histogram that any number of threads add to without a lock, while others read it.
#pragma once

#include <algorithm>
#include <atomic>
#include <cmath>
#include <cstdint>
#include <vector>

namespace hotrow {

// Bucket bounds for times, in seconds.
inline std::vector<double> latency_bounds() {
  return {10e-6,  20e-6, 30e-6,  50e-6, 75e-6, 100e-6, 150e-6, 200e-6, 300e-6, 500e-6,
          750e-6, 0.001, 0.0015, 0.002, 0.003, 0.005,  0.0075, 0.01,   0.015,  0.02,
          0.03,   0.05,  0.075,  0.1,   0.2,   0.5,    1,      2,      5,      10};
}

class Histogram {
 public:
  struct Total {
    uint64_t count = 0;
    double sum = 0;
  };
  // What one reader has seen of each bucket. It starts empty.
  using Cursor = std::vector<Total>;

  // As in Prometheus, a bucket includes its upper bound, and a last one has no bound.
  explicit Histogram(std::vector<double> bounds)
      : bounds_(std::move(bounds)), buckets_(bounds_.size() + 1) {}

  // The value must be finite.
  void observe(double value) {
    Bucket& bucket =
        buckets_[std::lower_bound(bounds_.begin(), bounds_.end(), value) - bounds_.begin()];
    double sum = bucket.sum.load(std::memory_order_relaxed);
    while (!bucket.sum.compare_exchange_weak(sum, sum + value, std::memory_order_relaxed)) {
    }
    bucket.count.fetch_add(1, std::memory_order_relaxed);
  }

  // Calls visit(mean, count) for each bucket that has grown since the cursor was last here.
  // Observing each mean that many times gives another histogram the same buckets and the same sum.
  template <typename Visit>
  void visit_growth(Cursor& cursor, Visit visit) const {
    cursor.resize(buckets_.size());
    for (size_t i = 0; i < buckets_.size(); ++i) {
      const Total now{buckets_[i].count.load(std::memory_order_relaxed),
                      buckets_[i].sum.load(std::memory_order_relaxed)};
      const uint64_t count = now.count - cursor[i].count;
      if (count == 0) continue;
      // An observation may be in the sum and not yet in the count, so the mean is kept in bounds.
      double mean = (now.sum - cursor[i].sum) / count;
      if (i > 0) mean = std::fmax(mean, std::nextafter(bounds_[i - 1], HUGE_VAL));
      if (i < bounds_.size()) mean = std::fmin(mean, bounds_[i]);
      cursor[i] = now;
      visit(mean, count);
    }
  }

 private:
  struct Bucket {
    std::atomic<uint64_t> count{0};
    std::atomic<double> sum{0};
  };

  const std::vector<double> bounds_;
  std::vector<Bucket> buckets_;
};

}  // namespace hotrow
