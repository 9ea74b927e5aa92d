#pragma once

#include <pybind11/numpy.h>
#include <pybind11/pybind11.h>
#include <pybind11/stl.h>
#include <unistd.h>

#include "core/table/pooling.h"

namespace hotrow {

namespace py = pybind11;

template <typename T>
using Array = py::array_t<T, py::array::c_style>;

// Before 3.14, Python unwinds a daemon thread that asks for the GIL while the interpreter exits.
// Through the destructor of pybind11's guard that aborts the process, so here the thread waits.
class GilRelease {
 public:
  GilRelease() = default;
  GilRelease(const GilRelease&) = delete;
  GilRelease& operator=(const GilRelease&) = delete;
  ~GilRelease() {
    try {
      PyEval_RestoreThread(state_);
    } catch (...) {
      while (true) pause();
    }
  }

 private:
  PyThreadState* const state_ = PyEval_SaveThread();
};

using WithoutGil = py::call_guard<GilRelease>;

// Python passes device memory and streams as integers.
template <typename T = void>
T* address(uintptr_t value) {
  return reinterpret_cast<T*>(value);
}

template <typename T>
Array<T> to_array(const std::vector<T>& values) {
  return Array<T>(values.size(), values.data());
}

void bind_host(py::module_& module);
void bind_dlpack(py::module_& module);
void bind_updates(py::module_& module);
void bind_metrics(py::module_& module);
void bind_gpu(py::module_& module);

}  // namespace hotrow
