// Reading a DLPack capsule without consuming it. NumPy's and PyTorch's from_dlpack take ownership,
// but HPS's programs pass a capsule to a lookup and then convert the same capsule back to a tensor.
#include <arrow/c/dlpack_abi.h>  // This is DLPack's own dlpack.h, which pyarrow distributes.

#include "bindings/bindings.h"
#include "core/base/error.h"

namespace hotrow {
namespace {

// The fields stay valid while the capsule lives and is not consumed.
struct DlpackTensor {
  uintptr_t address;
  std::vector<int64_t> shape;
  std::optional<std::vector<int64_t>> strides;
  std::string dtype;
  std::optional<int> device;
};

std::string numpy_name(DLDataType type) {
  const bool is_scalar = type.lanes == 1;
  const bool is_wide = type.bits == 16 || type.bits == 32 || type.bits == 64;
  if (is_scalar && (is_wide || type.bits == 8)) {
    if (type.code == kDLInt) return concat("int", int{type.bits});
    if (type.code == kDLUInt) return concat("uint", int{type.bits});
    if (type.code == kDLFloat && is_wide) return concat("float", int{type.bits});
  }
  fail("the elements must be plain integers or floats");
}

std::optional<int> gpu_of(DLDevice device) {
  const DLDeviceType type = device.device_type;
  if (type == kDLCPU || type == kDLCUDAHost) return std::nullopt;
  if (type == kDLCUDA || type == kDLCUDAManaged) return device.device_id;
  fail("the memory must be on the host or on a CUDA device");
}

DlpackTensor read_capsule(const py::object& capsule) {
  if (!PyCapsule_IsValid(capsule.ptr(), "dltensor")) {
    fail("found ", Py_TYPE(capsule.ptr())->tp_name,
         ", expected an array or an unused DLPack capsule");
  }
  const DLTensor& tensor = capsule.cast<py::capsule>().get_pointer<DLManagedTensor>()->dl_tensor;
  DlpackTensor result;
  result.address = reinterpret_cast<uintptr_t>(tensor.data) + tensor.byte_offset;
  result.shape.assign(tensor.shape, tensor.shape + tensor.ndim);
  if (tensor.strides) result.strides.emplace(tensor.strides, tensor.strides + tensor.ndim);
  result.dtype = numpy_name(tensor.dtype);
  result.device = gpu_of(tensor.device);
  return result;
}

}  // namespace

void bind_dlpack(py::module_& module) {
  py::class_<DlpackTensor>(module, "DlpackTensor")
      .def(py::init(&read_capsule))
      .def_readonly("address", &DlpackTensor::address)
      .def_readonly("shape", &DlpackTensor::shape)
      .def_readonly("strides", &DlpackTensor::strides)
      .def_readonly("dtype", &DlpackTensor::dtype)
      .def_readonly("device", &DlpackTensor::device);
}

}  // namespace hotrow
