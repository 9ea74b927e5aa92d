// Copies meters to Triton's metrics port on a thread of its own. Triton takes a lock for each value
// that a histogram observes, so requests only add to atomics, and that thread pays for the rest.
#pragma once

#include <functional>

#include "triton/measurements.h"

namespace hotrow::triton {

// Appends its measurements, or returns false if what it measures has gone.
using Meter = std::function<bool(Measurements&)>;

// Reads the meter now and then once a second. Counters and histograms stay on the port for good,
// and a gauge for as long as some meter reports it.
void keep_publishing(Meter meter);

}  // namespace hotrow::triton
