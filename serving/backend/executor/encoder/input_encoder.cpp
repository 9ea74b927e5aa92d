#include "backend/executor/encoder/input_encoder.h"

#include <algorithm>
#include <cmath>
#include <cstring>
#include <map>
#include <nlohmann/json.hpp>

#include "core/base/string_hashes.h"

namespace hotrow::executor {
namespace {

std::vector<TensorSpec> encoder_specs(const nlohmann::json& list) {
  std::vector<TensorSpec> specs;
  for (const nlohmann::json& each : list) {
    TensorSpec& spec = specs.emplace_back();
    spec.name = each.at("name");
    spec.type = data_type_named(each.at("dtype"));
    spec.shape = each.at("shape").get<Shape>();
  }
  return specs;
}

template <typename T>
void store_encoded(std::byte* destination, T value) {
  std::memcpy(destination, &value, sizeof value);
}

}  // namespace

InputEncoder::InputEncoder(const nlohmann::json& description)
    : raw_inputs_(encoder_specs(description.at("raw_inputs"))),
      graph_inputs_(encoder_specs(description.at("graph_inputs"))) {
  if (description.contains("log_ids")) log_ids_.emplace(description["log_ids"]);
  for (const nlohmann::json& input : description.at("graph_inputs")) {
    std::vector<Source>& sources = sources_.emplace_back();
    for (const nlohmann::json& source : input.at("sources"))
      sources.push_back(parse_source(source));
    first_raw_input_.push_back(sources.empty() ? raw_position(input.at("name")) : sources[0].input);
  }
  for (size_t i = 0; i < sources_.size(); ++i) {
    const DataType type = graph_inputs_[i].type;
    for (const Source& source : sources_[i]) {
      const bool has_type = source.function == Function::kStandardise
                                ? type == DataType::kFloat32
                                : type == DataType::kInt64 || type == DataType::kInt32;
      const bool is_sound_bag =
          sources_[i].size() == 1 && source.width == 1 && graph_inputs_[i].shape.size() == 2 &&
          graph_inputs_[i].shape[1] > 0 && raw_inputs_[source.input].shape.size() == 2;
      if (has_type && (source.function != Function::kLogBag || is_sound_bag)) continue;
      fail("the encoded input ", graph_inputs_[i].name, " does not fit its sources");
    }
  }
}

size_t InputEncoder::raw_position(const std::string& name) const {
  for (size_t i = 0; i < raw_inputs_.size(); ++i) {
    if (raw_inputs_[i].name == name) return i;
  }
  fail("an encoded input is made from ", name, ", which is not an input");
}

InputEncoder::Source InputEncoder::parse_source(const nlohmann::json& source) const {
  static const std::map<std::string, Function> functions{
      {"copy", Function::kCopy},       {"farmhash", Function::kFarmhash},
      {"siphash", Function::kSiphash}, {"log_id", Function::kLogId},
      {"log_bag", Function::kLogBag},  {"standardise", Function::kStandardise}};
  const size_t input = raw_position(source.at("input"));
  const Shape& shape = raw_inputs_[input].shape;
  const int64_t item = source.value("item", int64_t{0});
  const int64_t width = source.contains("item") && !shape.empty() ? shape.back() : 1;
  if (item < 0 || item >= width) fail("input ", raw_inputs_[input].name, " has no item ", item);
  return {input,
          functions.at(source.at("function")),
          source.value("salt", std::array<uint64_t, 2>{}),
          source.value("seed", uint64_t{0}),
          static_cast<size_t>(item),
          static_cast<size_t>(width),
          source.value("mean", 0.0),
          source.value("deviation", 1.0),
          source.value("limit", HUGE_VAL),
          source.value("missing", 0.0)};
}

// The sources are interleaved: along a new last axis if the graph's input has one, and otherwise
// along their own.
Shape InputEncoder::encoded_shape(size_t graph_input, const Request& raw) const {
  const std::vector<Source>& sources = sources_[graph_input];
  const Shape& declared = graph_inputs_[graph_input].shape;
  const std::string& first = raw_inputs_[sources[0].input].name;
  const auto shape_of = [&](const Source& source) {
    Shape shape = raw[source.input].shape;
    if (source.width > 1) shape.back() = 1;
    return shape;
  };
  Shape shape = shape_of(sources[0]);
  for (const Source& source : sources) {
    if (shape_of(source) == shape) continue;
    fail("inputs: found shape ", describe(raw[sources[0].input].shape), " in ", first, " and ",
         describe(raw[source.input].shape), " in ", raw_inputs_[source.input].name,
         ", expected the same rows in each");
  }
  if (sources[0].function == Function::kLogBag) {
    // Otherwise a request without any data could claim any number of rows.
    if (shape[0] > 0 && shape[1] == 0) {
      fail("input ", first, ": found no items; send an empty bag as one empty string");
    }
    shape[1] = declared[1];
  } else if (declared.size() > shape.size() || (shape.empty() && sources.size() > 1)) {
    shape.push_back(sources.size());
  } else if (!shape.empty() &&
             __builtin_mul_overflow(shape.back(), sources.size(), &shape.back())) {
    fail("input ", first, ": its last axis is too long");
  }
  return shape;
}

int64_t InputEncoder::key_of(const Source& source, const RawValues& values, size_t position) const {
  if (source.function == Function::kCopy) return values.integer(position);
  std::string storage;
  const std::string_view text = values.text(position, storage);
  if (source.function == Function::kFarmhash) return farmhash(text);
  if (source.function == Function::kSiphash) return siphash(text, source.salt);
  const uint64_t key = log_ids_.value().key(text, source.seed);
  // A missing item of a bag is padding.
  return source.function == Function::kLogBag && key == source.seed ? 0 : key;
}

void InputEncoder::write(const Source& source, const RawValues& values, size_t position,
                         DataType type, std::byte* destination) const {
  try {
    if (source.function != Function::kStandardise) {
      const int64_t key = key_of(source, values, position);
      if (type == DataType::kInt64) return store_encoded(destination, key);
      return store_encoded(destination, static_cast<int32_t>(key ^ key >> 32));
    }
    const double number = values.number(position);
    if (std::isinf(number)) fail("expected a finite number, or NaN for a missing one");
    const double compressed = std::copysign(std::log1p(std::abs(number)), number);
    const double scaled = (compressed - source.mean) / source.deviation;
    const double limited = std::max(-source.limit, std::min(scaled, source.limit));
    store_encoded(destination, static_cast<float>(std::isnan(number) ? source.missing : limited));
  } catch (const Error& error) {
    fail("input ", raw_inputs_[source.input].name, ", element ", position, ": ", error.what());
  }
}

Request InputEncoder::encode(const Request& raw, Buffers& buffers) const {
  std::vector<std::optional<RawValues>> values(raw_inputs_.size());
  Request encoded;
  encoded.reserve(graph_inputs_.size());
  for (size_t i = 0; i < graph_inputs_.size(); ++i) {
    const std::vector<Source>& sources = sources_[i];
    const size_t first = first_raw_input_[i];
    if (sources.empty()) {
      encoded.push_back(raw.at(first));
      continue;
    }
    for (const Source& source : sources) {
      std::optional<RawValues>& checked = values[source.input];
      if (!checked) checked.emplace(raw_inputs_[source.input], raw.at(source.input));
    }
    Input& input = encoded.emplace_back();
    input.shape = encoded_shape(i, raw);
    const DataType type = graph_inputs_[i].type;
    const size_t count = values[first]->count() / sources[0].width, item_size = size_of(type);
    const size_t size = count ? byte_count(type, input.shape) : 0;
    std::byte* const data = buffers.emplace_back(new std::byte[size]()).get();
    input.parts.push_back({data, size});
    for (size_t column = 0; column < sources.size(); ++column) {
      const Source& source = sources[column];
      for (size_t position = 0; position < count; ++position) {
        size_t place = position * sources.size() + column;
        if (source.function == Function::kLogBag) {
          // A bag is cut to the graph's length, or left padded with the key 0.
          const size_t given = raw[first].shape[1], length = input.shape[1];
          if (position % given >= length) continue;
          place = position / given * length + position % given;
        }
        write(source, *values[source.input], position * source.width + source.item, type,
              data + place * item_size);
      }
    }
  }
  return encoded;
}

}  // namespace hotrow::executor
