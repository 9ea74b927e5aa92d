#pragma once

#include <pybind11/numpy.h>
#include <pybind11/pybind11.h>
#include <pybind11/stl.h>

#include "core/pooling.h"

namespace hotrow {

namespace py = pybind11;

template <typename T>
using Array = py::array_t<T, py::array::c_style>;
using WithoutGil = py::call_guard<py::gil_scoped_release>;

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
void bind_gpu(py::module_& module);

}  // namespace hotrow
