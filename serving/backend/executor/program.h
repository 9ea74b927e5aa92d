// A program is all that the executor needs to run a model, apart from its tables.
// serving/runtimes/program.py writes it.
#pragma once

#include <optional>

#include "backend/executor/guards.h"
#include "backend/executor/tensor.h"
#include "core/table/pooling.h"

namespace hotrow::executor {

struct TensorSpec {
  std::string name;
  DataType type;
  Shape shape;  // A size may be kDynamic.
};

struct LookupSpec {
  size_t table;
  Combiner combiner;
  int64_t negative_offset;
  bool has_offsets, has_weights;
  // Whether the keys are grouped by row of the batch, so that those of padding can be skipped.
  bool is_by_row;
};

// The lookups of one node share a kernel launch.
using LookupNodes = std::vector<std::vector<LookupSpec>>;

struct InteractionSpec {
  size_t table;
  int keys_per_sample;
  std::vector<int32_t> columns;
  bool is_by_row;
};

// The graph for ONNX Runtime. It also answers the requests for which compiled code's guards fail.
struct OnnxGraph {
  std::string library;  // The path of libonnxruntime.
  std::string model;    // The serialised graph, with one node of our own for each lookup.
  LookupNodes lookups;
};

struct CompiledGraph {
  std::string adapter, library;
  std::vector<Expression> guards;
  Tensors weights;  // Their data is in `packed_weights`.
  std::string packed_weights;
  LookupNodes lookups;
  std::vector<InteractionSpec> interactions;
  // Each further output after the model's own is a flag, which fails the request with this message.
  std::vector<std::string> faults;
};

struct Program {
  static Program parse(const std::string& json, std::string onnx_model, std::string weights);

  std::vector<TensorSpec> inputs, outputs;
  // Whether requests may be split, joined and padded along their first axis.
  bool is_batched;
  // The most rows in a batch or, for bare tables, the most bytes in a reply.
  int64_t max_size;
  // For bare tables: the keys that one sample has in all of them.
  int64_t sample_keys;
  // Bare tables have neither graph.
  std::optional<OnnxGraph> onnx;
  std::optional<CompiledGraph> compiled;
};

}  // namespace hotrow::executor
