#include "tensorrt/plugin_data.h"

#include <cstring>

#include "core/config/row_format.h"
#include "core/table/pooling.h"

namespace hotrow {
namespace {

using trt::PluginField;
using Type = trt::PluginFieldType;

class FieldReader {
 public:
  explicit FieldReader(const trt::PluginFieldCollection* fields) : fields_(fields) {}

  const PluginField* find(const char* name) const {
    for (int32_t i = 0; fields_ && i < fields_->nbFields; ++i) {
      const PluginField& field = fields_->fields[i];
      if (field.name && std::strcmp(field.name, name) == 0) return &field;
    }
    return nullptr;
  }

  // HPS's graphs end their strings with a NUL, and others do not.
  std::string text(const char* name) const {
    const PluginField& field = required(name);
    if (field.type != Type::kCHAR) fail("attribute ", name, ": expected a string");
    const auto* characters = static_cast<const char*>(field.data);
    return std::string(characters, strnlen(characters, field.length));
  }

  std::vector<int32_t> integers(const char* name, int64_t lowest, int64_t highest) const {
    const PluginField& field = required(name);
    if (field.type != Type::kINT32 && field.type != Type::kINT64) {
      fail("attribute ", name, ": expected integers");
    }
    std::vector<int32_t> values;
    for (int32_t i = 0; i < field.length; ++i) {
      const int64_t value =
          field.type == Type::kINT32 ? item<int32_t>(field, i) : item<int64_t>(field, i);
      if (value < lowest || value > highest) {
        fail("attribute ", name, ": found ", value, ", expected ", lowest, " to ", highest);
      }
      values.push_back(value);
    }
    return values;
  }

  std::vector<int32_t> exactly(size_t count, const char* name, int64_t lowest,
                               int64_t highest) const {
    std::vector<int32_t> values = integers(name, lowest, highest);
    if (values.size() != count) {
      fail("attribute ", name, ": found ", values.size(), " values, expected ", count);
    }
    return values;
  }

  int32_t integer(const char* name, int64_t lowest, int64_t highest) const {
    return exactly(1, name, lowest, highest)[0];
  }

 private:
  const PluginField& required(const char* name) const {
    const PluginField* field = find(name);
    if (!field || !field->data || field->length <= 0) fail("attribute ", name, " is missing");
    return *field;
  }

  // An engine does not promise to align its fields.
  template <typename T>
  static T item(const PluginField& field, int32_t i) {
    T value;
    std::memcpy(&value, static_cast<const char*>(field.data) + i * sizeof(T), sizeof(T));
    return value;
  }

  const trt::PluginFieldCollection* fields_;
};

// ONNX's numbers for the two types.
constexpr int32_t kOnnxFloat = 1, kOnnxFloat16 = 10;

}  // namespace

const trt::PluginFieldCollection* PluginData::attribute_names(NodeKind kind) {
  // Each kind of node uses a contiguous range of these.
  static constexpr PluginField kFields[] = {
      {"columns", nullptr, Type::kINT32, 0},        {"ps_config_file", nullptr, Type::kCHAR, 0},
      {"model_name", nullptr, Type::kCHAR, 0},      {"table_id", nullptr, Type::kINT32, 1},
      {"emb_vec_size", nullptr, Type::kINT32, 1},   {"bundle_id", nullptr, Type::kCHAR, 0},
      {"output_type", nullptr, Type::kINT32, 1},    {"combiner", nullptr, Type::kINT32, 0},
      {"has_offsets", nullptr, Type::kINT32, 0},    {"has_weights", nullptr, Type::kINT32, 0},
      {"negative_offset", nullptr, Type::kINT32, 0}};
  static constexpr trt::PluginFieldCollection kOfInteraction{6, kFields}, kOfLookup{6, kFields + 1},
      kOfLookups{10, kFields + 1};
  if (kind == NodeKind::kInteraction) return &kOfInteraction;
  return kind == NodeKind::kLookup ? &kOfLookup : &kOfLookups;
}

PluginData PluginData::parse(NodeKind kind, const trt::PluginFieldCollection* fields,
                             trt::TensorRTPhase phase) {
  const FieldReader reader(fields);
  if (phase == trt::TensorRTPhase::kRUNTIME) {
    const int32_t version = reader.integer("format_version", 1, INT32_MAX);
    if (version > kFormatVersion) {
      fail("found plugin data of version ", version, ", expected at most ", kFormatVersion,
           "; upgrade hotrow or rebuild the engine");
    }
  }
  PluginData data;
  data.kind = kind;
  data.ps_config_file = reader.text("ps_config_file");
  data.model_name = reader.text("model_name");
  if (reader.find("bundle_id")) data.bundle_id = reader.text("bundle_id");
  data.output_type =
      reader.find("output_type") ? reader.integer("output_type", 0, INT32_MAX) : kOnnxFloat;
  if (data.output_type != kOnnxFloat && data.output_type != kOnnxFloat16) {
    fail("attribute output_type: found ", data.output_type, ", expected ", kOnnxFloat,
         " (float) or ", kOnnxFloat16, " (float16)");
  }

  const bool has_several = kind == NodeKind::kLookups;
  const size_t count = has_several ? reader.integers("table_id", 0, INT32_MAX).size() : 1;
  const auto for_each = [&](const char* name, int64_t lowest, int64_t highest) {
    return reader.exactly(count, name, lowest, highest);
  };
  const auto optional = [&](const char* name, int64_t highest) {
    return has_several ? for_each(name, 0, highest) : std::vector<int32_t>{0};
  };
  data.table_id = for_each("table_id", 0, INT32_MAX);
  data.emb_vec_size = for_each("emb_vec_size", 1, kMaxWidth);
  data.combiner = optional("combiner", static_cast<int>(Combiner::kSqrtn));
  data.has_offsets = optional("has_offsets", 1);
  data.has_weights = optional("has_weights", 1);
  data.negative_offset = optional("negative_offset", INT32_MAX);
  int32_t input = 0;
  for (size_t i = 0; i < count; ++i) {
    const auto combiner = static_cast<Combiner>(data.combiner[i]);
    if (combiner == Combiner::kNone && (data.has_offsets[i] || data.has_weights[i])) {
      fail("lookup ", i, ": found offsets or weights, expected them only with a combiner");
    }
    const int32_t keys = input++;
    const int32_t offsets = data.has_offsets[i] ? input++ : kAbsent;
    data.inputs.push_back({keys, offsets, data.has_weights[i] ? input++ : kAbsent});
  }
  data.input_count = kind == NodeKind::kInteraction ? input + 1 : input;  // The dense input.
  if (kind == NodeKind::kInteraction) data.columns = reader.integers("columns", -1, INT32_MAX);
  return data;
}

bool PluginData::gives_fp16() const { return output_type == kOnnxFloat16; }

std::vector<PluginField> PluginData::serialise() const {
  const auto text = [](const char* name, const std::string& value) {
    return PluginField{name, value.c_str(), Type::kCHAR, static_cast<int32_t>(value.size() + 1)};
  };
  const auto integers = [](const char* name, const std::vector<int32_t>& values) {
    return PluginField{name, values.data(), Type::kINT32, static_cast<int32_t>(values.size())};
  };
  std::vector<PluginField> fields = {{"format_version", &kFormatVersion, Type::kINT32, 1},
                                     text("ps_config_file", ps_config_file),
                                     text("model_name", model_name),
                                     integers("table_id", table_id),
                                     integers("emb_vec_size", emb_vec_size),
                                     text("bundle_id", bundle_id),
                                     {"output_type", &output_type, Type::kINT32, 1}};
  if (kind == NodeKind::kInteraction) fields.push_back(integers("columns", columns));
  if (kind == NodeKind::kLookups) {
    fields.insert(
        fields.end(),
        {integers("combiner", combiner), integers("has_offsets", has_offsets),
         integers("has_weights", has_weights), integers("negative_offset", negative_offset)});
  }
  return fields;
}

}  // namespace hotrow
