#include "backend/executor/tables.h"

#include <algorithm>

namespace hotrow::executor {
namespace {

template <typename Element>
const Element* vector_data(const Tensor& tensor, DataType type, int64_t count, const char* what) {
  const int64_t found = element_count(tensor.shape);
  if (found != count) fail("a lookup has ", found, " ", what, ", and needs ", count);
  if (tensor.type != type || (tensor.stride != 1 && count > 1)) {
    fail("the ", what, " of a lookup are not a contiguous tensor of ", name_of(type));
  }
  return static_cast<const Element*>(tensor.data);
}

template <typename Key>
std::vector<int64_t> read_keys(const LookupCall& call) {
  std::vector<int64_t> keys(call.key_count);
  const auto* given = static_cast<const Key*>(call.keys.data);
  for (int64_t i = 0; i < call.key_count; ++i) {
    const int64_t key = given[i * call.keys.stride];
    keys[i] = key < 0 ? key + call.spec.negative_offset : key;
  }
  return keys;
}

}  // namespace

std::vector<LookupCall> calls_of(const std::vector<LookupSpec>& node, const Tables& tables,
                                 const Tensors& inputs, const Tensors& outputs) {
  std::vector<LookupCall> calls;
  calls.reserve(node.size());
  size_t next = 0;
  for (const LookupSpec& spec : node) {
    const Tensor &keys = inputs.at(next++), &output = outputs.at(calls.size());
    const TableConfig& config = tables.at(spec.table).config;
    if (output.shape.at(1) != config.format.width) {
      fail("the table ", config.name, " has width ", config.format.width, ", but the graph needs ",
           output.shape[1]);
    }
    if (keys.type != DataType::kInt64 && keys.type != DataType::kInt32) {
      fail("the keys of a lookup have type ", name_of(keys.type), ", and need int32 or int64");
    }
    const int64_t count = element_count(keys.shape);
    Pooling pooling;
    pooling.combiner = spec.combiner;
    pooling.bags = output.shape[0];
    if (spec.has_offsets) {
      const Tensor& offsets = inputs.at(next++);
      const int64_t needed = pooling.bags > 0 ? pooling.bags + 1 : element_count(offsets.shape);
      pooling.offsets = vector_data<int64_t>(offsets, DataType::kInt64, needed, "offsets");
    }
    if (spec.has_weights) {
      pooling.weights = vector_data<float>(inputs.at(next++), DataType::kFloat32, count, "weights");
    }
    calls.push_back({spec, keys, count, pooling, output});
  }
  return calls;
}

void HostLookups::look_up(int64_t node, const Tensors& inputs, const Tensors& outputs) {
  for (const LookupCall& call : calls_of(nodes_.at(node), tables_, inputs, outputs)) {
    const auto keys =
        call.keys.type == DataType::kInt64 ? read_keys<int64_t>(call) : read_keys<int32_t>(call);
    const Table& table = tables_[call.spec.table];
    const float default_value = table.config.default_value;
    auto* output = static_cast<float*>(call.output.data);
    const int64_t count = call.output.shape[0], width = call.output.shape[1];
    // A host table writes only contiguous rows.
    const std::unique_ptr<float[]> staged(call.output.row_stride ? new float[count * width]
                                                                 : nullptr);
    float* rows = staged ? staged.get() : output;
    if (call.spec.combiner == Combiner::kNone) {
      table.host->lookup(keys.data(), keys.size(), default_value, rows);
    } else {
      table.host->pool(keys.data(), keys.size(), call.pooling, default_value, rows);
    }
    for (int64_t row = 0; staged && row < count; ++row) {
      std::copy_n(rows + row * width, width, output + row * call.output.row_stride);
    }
  }
}

void HostLookups::interact(int64_t, const Tensor&, const Tensor&, const Tensor&) {
  fail("the fused interaction runs only on a GPU");
}

}  // namespace hotrow::executor
