#include "backend/executor/model.h"

namespace hotrow::executor {
namespace {

bool fits(const Shape& shape, const Shape& declared) {
  if (shape.size() != declared.size()) return false;
  for (size_t axis = 0; axis < shape.size(); ++axis) {
    if (shape[axis] < 0) return false;
    if (declared[axis] != kDynamic && declared[axis] != shape[axis]) return false;
  }
  return true;
}

bool has_bytes_for_shape(const Input& input, DataType type) {
  size_t given = 0, needed = size_of(type);
  for (const Input::Part& part : input.parts) given += part.size;
  for (const int64_t size : input.shape) {
    if (__builtin_mul_overflow(needed, size, &needed)) return false;
  }
  return given == needed;
}

}  // namespace

std::unique_ptr<Model> Model::open(Program program, StoredWeights weights, Tables tables,
                                   const std::vector<int>& devices) {
  if (!program.onnx) return open_bare_tables(std::move(program), std::move(tables), devices);
  return open_graph_model(std::move(program), std::move(weights), std::move(tables), devices);
}

void Model::check_shapes(const Request& request) const {
  for (size_t i = 0; i < program_.inputs.size(); ++i) {
    const TensorSpec& spec = program_.inputs[i];
    const Input& input = request.at(i);
    if (!fits(input.shape, spec.shape)) {
      fail("input ", spec.name, ": found shape ", describe(input.shape), ", expected ",
           describe(spec.shape));
    }
    if (!has_bytes_for_shape(input, spec.type)) {
      fail("input ", spec.name, ": its data does not match its shape ", describe(input.shape));
    }
  }
}

}  // namespace hotrow::executor
