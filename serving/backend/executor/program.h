// A program is all that the executor needs to run a model, apart from its tables.
// serving/runtimes/program.py writes it.
#pragma once

#include <algorithm>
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
  std::string library;                       // The path of libonnxruntime.
  std::vector<std::string> inputs, outputs;  // The names that they have in that graph.
  LookupNodes lookups;
};

struct CompiledGraph {
  std::string adapter, library;
  std::vector<Expression> guards;
  Tensors weights;  // Their data is in StoredWeights::packed.
  LookupNodes lookups;
  std::vector<InteractionSpec> interactions;
  // Each further output after the model's own is a flag, which fails the request with this message.
  std::vector<std::string> faults;
};

// collator.h describes the layouts of a batch. Under kWhole, each request runs alone as it is.
enum class Layout { kWhole, kRows, kGroups };
enum class BoundsKind { kLengths, kStarts, kOffsets };

// Inputs are given by their positions.
struct JaggedInput {
  std::vector<size_t> values;
  size_t bounds;
  BoundsKind kind;
};

struct BatchPlan {
  bool is_shared(size_t input) const { return std::count(shared.begin(), shared.end(), input); }
  bool is_padded(size_t input) const { return std::count(padded.begin(), padded.end(), input); }

  Layout layout;
  std::vector<JaggedInput> jagged;
  // The histories, whose second axis may be padded.
  std::vector<size_t> padded;
  // The rest is for groups.
  std::vector<size_t> shared;
  size_t candidate_axis;
  // Whether the graph has the leading axis. If not, a batch is one group of one request.
  bool is_stacked;
  int64_t group_size, most_candidates;
};

// The part of a program that a release can change.
struct StoredWeights {
  // Reads the two files from a folder.
  static StoredWeights read(const std::string& folder);

  std::string graph;   // For ONNX Runtime, with one node of our own for each lookup.
  std::string packed;  // The arguments of compiled code.
};

class InputEncoder;

struct Program {
  static Program parse(const std::string& json);

  // Whether some input has a free axis besides that of the rows or candidates.
  bool has_free_axes() const;

  std::vector<TensorSpec> inputs, outputs;
  BatchPlan plan;
  // The most rows in a batch or, for bare tables, the most bytes in a reply.
  int64_t max_size;
  // For bare tables: the keys that one sample has in all of them.
  int64_t sample_keys;
  // Whether the last output is false for each item that the catalogue lacks.
  bool marks_unknown_items;
  // Bare tables have neither graph.
  std::optional<OnnxGraph> onnx;
  std::optional<CompiledGraph> compiled;
  // If it is set, callers send its raw inputs, from which it makes `inputs`.
  std::shared_ptr<const InputEncoder> encoder{};
  // The id of the weights that come with the program, and whether they have yet to be released.
  std::string weights_id{};
  bool is_draft = false;
  // If it is set, Python prepares newly released weights there, in a subfolder named by their id.
  std::string prepared_folder{};
};

}  // namespace hotrow::executor
