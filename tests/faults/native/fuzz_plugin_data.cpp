// Feeds the plugin creators seeded, damaged attributes: fuzz_plugin_data HPS.json ROUNDS.
// What they accept must survive being stored and read back. The sanitizers judge the rest.
#include <algorithm>
#include <cstring>
#include <iostream>
#include <map>
#include <memory>
#include <random>

#include "core/config/config.h"
#include "tensorrt/plugin.h"

namespace {

using namespace hotrow::trt;

struct Attribute {
  PluginFieldType type;
  std::string bytes;
};
using Attributes = std::map<std::string, Attribute>;

std::mt19937_64 generator;
size_t below(size_t count) { return generator() % count; }

size_t item_bytes(PluginFieldType type) {
  return type == PluginFieldType::kINT64 ? 8 : type == PluginFieldType::kINT32 ? 4 : 1;
}

Attribute integer(int32_t value) {
  return {PluginFieldType::kINT32, std::string(reinterpret_cast<char*>(&value), sizeof value)};
}

Attributes sound_attributes(const hotrow::TableConfig& table) {
  Attributes attributes{{"ps_config_file", {PluginFieldType::kCHAR, table.path}},
                        {"model_name", {PluginFieldType::kCHAR, table.model}},
                        {"bundle_id", {PluginFieldType::kCHAR, std::string(1, '\0')}},
                        {"emb_vec_size", integer(table.format.width)}};
  for (const char* name :
       {"table_id", "has_offsets", "has_weights", "negative_offset", "columns"}) {
    attributes[name] = integer(0);
  }
  for (const char* name : {"format_version", "output_type", "combiner"}) {
    attributes[name] = integer(1);
  }
  return attributes;
}

void damage(Attributes& attributes) {
  constexpr int32_t kEdges[] = {INT32_MIN, -2, -1, 0, 1, 2, 3, 4, 10, 16384, 16385, INT32_MAX};
  const auto chosen = std::next(attributes.begin(), below(attributes.size()));
  std::string& bytes = chosen->second.bytes;
  switch (below(6)) {
    case 0:
      attributes.erase(chosen);
      break;
    case 1:
      chosen->second.type = static_cast<PluginFieldType>(below(16));
      break;
    case 2:
      bytes.resize(below(bytes.size() + 1));
      break;
    case 3:
      chosen->second = integer(kEdges[below(std::size(kEdges))]);
      break;
    case 4:
      for (auto& [name, each] : attributes) {
        if (each.type == PluginFieldType::kINT32 && name != "format_version" &&
            name != "output_type") {
          each.bytes += each.bytes;
        }
      }
      break;
    default:
      // Not in the path, which would then lead to files that are not this test's.
      if (!bytes.empty() && chosen->first != "ps_config_file") {
        bytes[below(bytes.size())] = generator();
      }
  }
}

// Each value gets a misaligned block that ends where it does, so a read past it is reported.
std::unique_ptr<IPluginV3> create(IPluginCreatorV3One& creator, const Attributes& attributes,
                                  TensorRTPhase phase) {
  std::vector<std::unique_ptr<char[]>> blocks;
  std::vector<PluginField> fields;
  for (const auto& [name, each] : attributes) {
    char* data = blocks.emplace_back(new char[each.bytes.size() + 1]).get() + 1;
    std::copy(each.bytes.begin(), each.bytes.end(), data);
    const int32_t length = each.bytes.size() / item_bytes(each.type);
    fields.push_back({name.c_str(), data, each.type, length});
  }
  const PluginFieldCollection collection{static_cast<int32_t>(fields.size()), fields.data()};
  return std::unique_ptr<IPluginV3>(creator.createPlugin("node", &collection, phase));
}

Attributes stored_by(IPluginV3& plugin) {
  auto* runtime = static_cast<IPluginV3OneRuntime*>(
      plugin.getCapabilityInterface(PluginCapabilityType::kRUNTIME));
  const PluginFieldCollection* stored = runtime->getFieldsToSerialize();
  Attributes attributes;
  std::for_each(stored->fields, stored->fields + stored->nbFields, [&](const PluginField& field) {
    const auto* data = static_cast<const char*>(field.data);
    attributes[field.name] = {field.type, std::string(data, field.length * item_bytes(field.type))};
  });
  return attributes;
}

bool operator==(const Attribute& a, const Attribute& b) {
  return a.type == b.type && a.bytes == b.bytes;
}

}  // namespace

int main(int, char** arguments) {
  const hotrow::TableConfig table = hotrow::read_config(arguments[1]).at(0);
  static const hotrow::Creators creators = hotrow::make_creators("");
  const auto creator_at = [](size_t i) { return static_cast<IPluginCreatorV3One*>(creators[i]); };
  // Holds the table, so that no round has to load it.
  const auto first = create(*creator_at(0), sound_attributes(table), TensorRTPhase::kRUNTIME);
  const long rounds = std::atol(arguments[2]);
  long accepted = 0;
  for (long round = 0; first && round < rounds; ++round) {
    Attributes attributes = sound_attributes(table);
    for (size_t count = 1 + below(4); count > 0; --count) damage(attributes);
    IPluginCreatorV3One& creator = *creator_at(below(creators.size()));
    const TensorRTPhase phase = below(8) ? TensorRTPhase::kBUILD : TensorRTPhase::kRUNTIME;
    const auto plugin = create(creator, attributes, phase);
    if (!plugin) continue;
    const Attributes stored = stored_by(*std::unique_ptr<IPluginV3>(plugin->clone()));
    const auto again = create(creator, stored, phase);
    if (!again || stored_by(*again) != stored) {
      std::cerr << "round " << round << ": the plugin cannot read back what it stored\n";
      return 1;
    }
    ++accepted;
  }
  std::cout << "plugin data: accepted " << accepted << " of " << rounds << "\n";
  return accepted > 0 && accepted < rounds ? 0 : 1;
}
