#include "tensorrt/plugin_data.h"

#include <cstring>

#include "core/row_format.h"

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

  int32_t integer(const char* name, int64_t lowest, int64_t highest) const {
    const std::vector<int32_t> values = integers(name, lowest, highest);
    if (values.size() != 1)
      fail("attribute ", name, ": found ", values.size(), " values, expected 1");
    return values[0];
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

}  // namespace

const trt::PluginFieldCollection* PluginData::attribute_names(NodeKind kind) {
  static constexpr PluginField kFields[] = {
      {"ps_config_file", nullptr, Type::kCHAR, 0}, {"model_name", nullptr, Type::kCHAR, 0},
      {"table_id", nullptr, Type::kINT32, 1},      {"emb_vec_size", nullptr, Type::kINT32, 1},
      {"bundle_id", nullptr, Type::kCHAR, 0},      {"columns", nullptr, Type::kINT32, 0}};
  static constexpr trt::PluginFieldCollection kOfLookup{5, kFields}, kOfInteraction{6, kFields};
  return kind == NodeKind::kLookup ? &kOfLookup : &kOfInteraction;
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
  data.table_id = reader.integer("table_id", 0, INT32_MAX);
  data.emb_vec_size = reader.integer("emb_vec_size", 1, kMaxWidth);
  if (reader.find("bundle_id")) data.bundle_id = reader.text("bundle_id");
  if (kind == NodeKind::kInteraction) data.columns = reader.integers("columns", -1, INT32_MAX);
  return data;
}

std::vector<PluginField> PluginData::serialise() const {
  const auto text = [](const char* name, const std::string& value) {
    return PluginField{name, value.c_str(), Type::kCHAR, static_cast<int32_t>(value.size() + 1)};
  };
  std::vector<PluginField> fields = {{"format_version", &kFormatVersion, Type::kINT32, 1},
                                     text("ps_config_file", ps_config_file),
                                     text("model_name", model_name),
                                     {"table_id", &table_id, Type::kINT32, 1},
                                     {"emb_vec_size", &emb_vec_size, Type::kINT32, 1},
                                     text("bundle_id", bundle_id)};
  if (kind == NodeKind::kInteraction) {
    fields.push_back(
        {"columns", columns.data(), Type::kINT32, static_cast<int32_t>(columns.size())});
  }
  return fields;
}

}  // namespace hotrow
