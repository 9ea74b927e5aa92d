#include "bindings/bindings.h"
#include "core/base/log.h"
#include "tensorrt/registration.h"

PYBIND11_MODULE(_native, module) {
  namespace py = pybind11;
  module.doc() = "The core in libhps_plugin.so. Private: use hotrow.plugin.";
  const py::handle error = py::register_local_exception<hotrow::Error>(
      module, "NativeError", py::module_::import("hotrow.common.errors").attr("HotrowError"));
  py::register_local_exception<hotrow::StoreError>(module, "StoreError", error);
  py::register_local_exception<hotrow::DeviceError>(module, "DeviceError", error);
  hotrow::send_log_to(
      py::module_::import("hotrow.common.logs").attr("receive_native_messages")().cast<int>());
  module.def("register_plugins", &hotrow::register_plugins);
  hotrow::bind_host(module);
  hotrow::bind_dlpack(module);
  hotrow::bind_updates(module);
#ifdef HOTROW_WITH_CUDA
  hotrow::bind_gpu(module);
#else
  module.def("cuda_version", [] { return 0; });
  module.def("cuda_architectures", [] { return ""; });
  module.def("gpu_fault", [] { return ""; });
  module.def("why_no_gpu", [] { return "hotrow was built without CUDA, as nvcc was not found"; });
#endif
  hotrow::bind_metrics(module);
}
