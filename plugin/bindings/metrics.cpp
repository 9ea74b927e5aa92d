// The meters of plugin/triton/metrics.h, for the processes of Triton's Python backend.
#include "triton/metrics.h"

#include <thread>

#include "bindings/bindings.h"
#include "core/lookup/host_table.h"

#ifdef HOTROW_WITH_CUDA
#include "cuda/cache/cache.h"
#endif

namespace hotrow {
namespace {

// pybind11 would turn a bare std::function into a Python function.
struct BoundMeter {
  triton::Measurements read() {
    triton::Measurements measurements;
    meter(measurements);
    return measurements;
  }

  triton::Meter meter;
};

// A Python thread could not do this, because a call that is stuck in Triton holds the GIL.
void exit_with_parent() {
  std::thread([parent = getppid()] {
    while (getppid() == parent) sleep(1);
    _exit(1);
  }).detach();
}

}  // namespace

void bind_metrics(py::module_& module) {
  module.def("exit_with_parent", &exit_with_parent);
  using triton::Measurement;
  py::class_<Measurement>(module, "Measurement")
      .def_property_readonly("name", [](const Measurement& self) { return self.metric->name; })
      .def_property_readonly("description",
                             [](const Measurement& self) { return self.metric->description; })
      .def_property_readonly("bounds",
                             [](const Measurement& self) {
                               return self.metric->bounds ? self.metric->bounds()
                                                          : std::vector<double>{};
                             })
      .def_readonly("labels", &Measurement::labels)
      .def_readonly("value", &Measurement::value)
      .def_readonly("times", &Measurement::times);
  py::class_<BoundMeter> meter(module, "Meter");
  meter.def("read", &BoundMeter::read, WithoutGil());
  meter.def(py::init([](const TableConfig& config, const std::shared_ptr<HostTable>& table) {
    return BoundMeter{triton::table_meter(config, table)};
  }));
#ifdef HOTROW_WITH_CUDA
  meter.def(py::init([](const TableConfig& config, const std::shared_ptr<Cache>& cache) {
    return BoundMeter{triton::cache_meter(config, cache)};
  }));
#endif
}

}  // namespace hotrow
