// A node's attributes, which are also what an engine stores for it.
#pragma once

#include <string>
#include <vector>

#include "tensorrt/abi.h"

namespace hotrow {

enum class NodeKind { kLookup, kInteraction };

struct PluginData {
  // Every release reads all earlier versions; see docs/formats.md.
  static constexpr int32_t kFormatVersion = 1;

  // The attributes that an ONNX node of this kind may carry.
  static const trt::PluginFieldCollection* attribute_names(NodeKind kind);
  static PluginData parse(NodeKind kind, const trt::PluginFieldCollection* fields,
                          trt::TensorRTPhase phase);
  // The fields point into this object.
  std::vector<trt::PluginField> serialise() const;

  NodeKind kind;
  std::string ps_config_file;
  std::string model_name;
  int32_t table_id;
  int32_t emb_vec_size;
  std::string bundle_id;         // Empty for a node that was inserted by hand.
  std::vector<int32_t> columns;  // Of an interaction.
};

}  // namespace hotrow
