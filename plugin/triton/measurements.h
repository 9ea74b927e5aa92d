// What a meter reports each time that it is read. Nothing here depends on how it reaches Triton.
#pragma once

#include <string>
#include <utility>
#include <vector>

#include "core/base/histogram.h"

namespace hotrow::triton {

using Labels = std::vector<std::pair<std::string, std::string>>;

// The numbers are Triton's.
enum class MetricKind : int { kCounter = 0, kGauge = 1, kHistogram = 2 };

struct Metric {
  MetricKind kind;
  const char* name;
  const char* description;
  std::vector<double> (*bounds)() = nullptr;  // A histogram's.
  // If several meters report one gauge, it shows the highest of their values unless this is set.
  bool shows_lowest = false;
};

// A gauge's value, a counter's growth, or a value that a histogram has seen `times` more times.
struct Measurement {
  const Metric* metric;
  Labels labels;
  double value;
  uint64_t times = 1;
};
using Measurements = std::vector<Measurement>;

// `seen` is the total at the last measurement.
inline void read_counter(const Metric& metric, const Labels& labels, uint64_t total, uint64_t& seen,
                         Measurements& out) {
  out.push_back({&metric, labels, static_cast<double>(std::max(total, seen) - seen)});
  seen = std::max(total, seen);
}

// A series is reported even if it is empty, because a rate needs a sample from before the growth.
inline void read_histogram(const Metric& metric, const Labels& labels, const Histogram& histogram,
                           Histogram::Cursor& cursor, Measurements& out) {
  out.push_back({&metric, labels, 0, 0});
  histogram.visit_growth(
      cursor, [&](double mean, uint64_t count) { out.push_back({&metric, labels, mean, count}); });
}

}  // namespace hotrow::triton
