// A node's attributes, which are also what an engine stores for it.
#pragma once

#include <string>
#include <vector>

#include "tensorrt/abi.h"

namespace hotrow {

// HPS_TRT in its versions 1 and 2, and HPS_DOT_TRT.
enum class NodeKind { kLookup, kLookups, kInteraction };

struct PluginData {
  // Every release reads all earlier versions; see docs/formats.md.
  static constexpr int32_t kFormatVersion = 2;
  static constexpr int32_t kAbsent = -1;

  // Where one lookup's tensors are among the node's inputs.
  struct Inputs {
    int32_t keys, offsets, weights;
  };

  // The attributes that an ONNX node of this kind may carry.
  static const trt::PluginFieldCollection* attribute_names(NodeKind kind);
  static PluginData parse(NodeKind kind, const trt::PluginFieldCollection* fields,
                          trt::TensorRTPhase phase);
  // The fields point into this object.
  std::vector<trt::PluginField> serialise() const;
  size_t lookups() const { return table_id.size(); }
  bool gives_fp16() const;

  NodeKind kind;
  std::string ps_config_file;
  std::string model_name;
  std::string bundle_id;         // Empty for a node that was inserted by hand.
  std::vector<int32_t> columns;  // Only an interaction has these.
  int32_t output_type;
  // One item for each lookup.
  std::vector<int32_t> table_id, emb_vec_size, combiner, has_offsets, has_weights, negative_offset;
  std::vector<Inputs> inputs;
  int32_t input_count;
};

}  // namespace hotrow
