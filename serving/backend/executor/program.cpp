#include "backend/executor/program.h"

#include <map>
#include <nlohmann/json.hpp>

#include "backend/executor/encoder/input_encoder.h"
#include "core/base/file.h"

namespace hotrow::executor {
namespace {

using Json = nlohmann::json;

constexpr int kFormatVersion = 3;

template <typename Parse>
auto parse_each(const Json& list, Parse parse) {
  std::vector<decltype(parse(list))> parsed;
  for (const Json& item : list) parsed.push_back(parse(item));
  return parsed;
}

TensorSpec parse_spec(const Json& spec) {
  return {spec.at("name"), data_type_named(spec.at("dtype")), spec.at("shape")};
}

Tensor parse_weight(const Json& weight) {
  return {data_type_named(weight.at("dtype")), weight.at("shape"), nullptr};
}

LookupSpec parse_lookup(const Json& lookup) {
  return {lookup.at("table"),           static_cast<Combiner>(lookup.at("combiner").get<int>()),
          lookup.at("negative_offset"), lookup.at("has_offsets"),
          lookup.at("has_weights"),     lookup.at("is_by_row")};
}

LookupNodes parse_lookup_nodes(const Json& nodes) {
  return parse_each(nodes, [](const Json& node) { return parse_each(node, parse_lookup); });
}

InteractionSpec parse_interaction(const Json& node) {
  return {node.at("table"), node.at("keys_per_sample"), node.at("columns"), node.at("is_by_row")};
}

JaggedInput parse_jagged(const Json& jagged) {
  const std::map<std::string, BoundsKind> kinds{{"lengths", BoundsKind::kLengths},
                                                {"starts", BoundsKind::kStarts},
                                                {"offsets", BoundsKind::kOffsets}};
  return {jagged.at("values"), jagged.at("bounds"), kinds.at(jagged.at("kind"))};
}

BatchPlan parse_plan(const Json& plan) {
  const std::map<std::string, Layout> layouts{
      {"whole", Layout::kWhole}, {"rows", Layout::kRows}, {"groups", Layout::kGroups}};
  return {layouts.at(plan.at("layout")),
          parse_each(plan.at("jagged"), parse_jagged),
          plan.at("padded"),
          plan.at("shared"),
          plan.at("candidate_axis"),
          plan.at("is_stacked"),
          plan.at("group_size"),
          plan.at("most_candidates")};
}

// An expression is a number, or a list of an operator's name and its arguments.
Expression parse_expression(const Json& json) {
  if (json.is_number()) return {Expression::Operator::kConstant, json, {}};
  Expression expression{Expression::operator_named(json.at(0)), 0, {}};
  for (size_t i = 1; i < json.size(); ++i) {
    expression.arguments.push_back(parse_expression(json[i]));
  }
  return expression;
}

CompiledGraph parse_compiled(const Json& json) {
  return {json.at("adapter"),
          json.at("library"),
          parse_each(json.at("guards"), parse_expression),
          parse_each(json.at("weights"), parse_weight),
          parse_lookup_nodes(json.at("lookups")),
          parse_each(json.at("interactions"), parse_interaction),
          json.at("faults")};
}

}  // namespace

bool Program::has_free_axes() const {
  for (size_t i = 0; i < inputs.size(); ++i) {
    const Shape& shape = inputs[i].shape;
    size_t batch_axes = plan.layout == Layout::kWhole ? 0 : 1;
    if (!plan.is_shared(i)) batch_axes += plan.candidate_axis;
    if (std::count(shape.begin() + batch_axes, shape.end(), kDynamic) > 0) return true;
  }
  return !plan.jagged.empty();
}

StoredWeights StoredWeights::read(const std::string& folder) {
  return {InputFile(folder + "/graph.onnx").read_all(),
          InputFile(folder + "/weights.bin").read_all()};
}

Program Program::parse(const std::string& text) {
  try {
    const Json json = Json::parse(text);
    if (json.at("format_version") != kFormatVersion) {
      fail("another release of hotrow wrote this program; write the repository again");
    }
    Program program{parse_each(json.at("inputs"), parse_spec),
                    parse_each(json.at("outputs"), parse_spec),
                    parse_plan(json.at("plan")),
                    json.at("max_size"),
                    json.at("sample_keys"),
                    json.at("marks_unknown_items"),
                    {},
                    {}};
    if (const Json& onnx = json.at("onnx"); !onnx.is_null()) {
      program.onnx = {onnx.at("library"), onnx.at("inputs"), onnx.at("outputs"),
                      parse_lookup_nodes(onnx.at("lookups"))};
    }
    if (const Json& compiled = json.at("compiled"); !compiled.is_null()) {
      program.compiled = parse_compiled(compiled);
    }
    if (json.contains("encoder")) program.encoder = std::make_shared<InputEncoder>(json["encoder"]);
    program.weights_id = json.at("weights_id");
    program.is_draft = json.at("is_draft");
    return program;
  } catch (const Json::exception& error) {
    fail("the program is damaged: ", error.what());
  }
}

}  // namespace hotrow::executor
