// The input encoder as a Python class, so that every runtime gets the keys that the server makes.
#include <nlohmann/json.hpp>

#include "backend/executor/encoder/input_encoder.h"
#include "bindings/bindings.h"

namespace hotrow::executor {
namespace {

// Writes an array of `str` objects in Triton's format.
std::string with_length_prefixes(const py::array& array) {
  std::string data;
  const auto* items = static_cast<PyObject* const*>(array.data());
  for (py::ssize_t i = 0; i < array.size(); ++i) {
    const auto text = py::handle(items[i]).cast<std::string_view>();
    const auto length = static_cast<uint32_t>(text.size());
    data.append(reinterpret_cast<const char*>(&length), sizeof length).append(text);
  }
  return data;
}

// `inputs` has passed Signature.conform.
py::dict encode_arrays(const InputEncoder& encoder, const py::dict& inputs) {
  std::vector<py::object> owners;
  Request raw;
  for (const TensorSpec& spec : encoder.raw_inputs()) {
    const auto array = py::array::ensure(inputs[spec.name.c_str()], py::array::c_style);
    if (!array) fail("input ", spec.name, ": expected an array");
    Input& input = raw.emplace_back();
    input.shape.assign(array.shape(), array.shape() + array.ndim());
    std::string_view data(static_cast<const char*>(array.data()), array.nbytes());
    owners.push_back(array);
    if (array.dtype().kind() == 'O') {
      data = owners.emplace_back(py::bytes(with_length_prefixes(array))).cast<std::string_view>();
    }
    input.parts.push_back({reinterpret_cast<const std::byte*>(data.data()), data.size()});
  }
  InputEncoder::Buffers buffers;
  Request encoded;
  {
    const GilRelease unlocked;
    encoded = encoder.encode(raw, buffers);
  }
  py::dict arrays;
  for (size_t i = 0; i < encoded.size(); ++i) {
    const TensorSpec& spec = encoder.graph_inputs()[i];
    py::array array(py::dtype(name_of(spec.type)), encoded[i].shape);
    encoded[i].copy_to(array.mutable_data(), 0, array.nbytes());
    arrays[spec.name.c_str()] = array;
  }
  return arrays;
}

}  // namespace

void bind_input_encoder(py::module_& module) {
  py::class_<InputEncoder>(module, "InputEncoder")
      .def(py::init([](const std::string& text) {
        return std::make_unique<InputEncoder>(nlohmann::json::parse(text));
      }))
      .def("encode", encode_arrays);
}

}  // namespace hotrow::executor
