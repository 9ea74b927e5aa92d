// An interpreter for the part of JSON Schema that pydantic generates from hps_config/. The classes
// there are the one definition of every default, range and alias, but the plugin has to read a
// configuration inside TensorRT, where there is no Python.
#include "core/config/schema.h"

#include <regex.h>

#include <algorithm>
#include <cctype>

namespace hotrow {
namespace {

const Json& root_schema() {
  static const Json& schema = *new Json(Json::parse(
#include "hps_schema.inc"
      ));
  return schema;
}

// Follows a reference, and drops the null alternative of an optional key.
const Json& resolve(const Json& schema) {
  if (schema.contains("anyOf")) return resolve(schema["anyOf"][0]);
  if (!schema.contains("$ref")) return schema;
  const std::string pointer = schema["$ref"].get<std::string>().substr(1);
  return root_schema().at(Json::json_pointer(pointer));
}

bool matches(const std::string& text, const std::string& pattern) {
  regex_t compiled;
  if (regcomp(&compiled, pattern.c_str(), REG_EXTENDED | REG_NOSUB) != 0) {
    fail("the schema's pattern ", pattern, " does not compile");
  }
  // regexec stops at a NUL, and its ranges may take in other letters under the host's locale.
  const auto is_printable_ascii = [](char c) { return c >= ' ' && c <= '~'; };
  const bool result = std::all_of(text.begin(), text.end(), is_printable_ascii) &&
                      regexec(&compiled, text.c_str(), 0, nullptr, 0) == 0;
  regfree(&compiled);
  return result;
}

// A long double holds every 64-bit integer exactly, signed or unsigned.
long double exact_value(const Json& number) {
  if (number.is_number_unsigned()) return number.get<uint64_t>();
  if (number.is_number_integer()) return number.get<int64_t>();
  return number.get<double>();
}

Json normalize(const Json& value, const Json& schema, const std::string& place);

Json normalize_choice(const Json& value, const Json& schema, const Field& field) {
  const Json aliases = schema.value("x-aliases", Json::object());
  if (value.is_string() && aliases.contains(value)) return aliases[value.get<std::string>()];
  std::string names;
  for (const Json& name : schema["enum"]) {
    if (value == name) return value;
    if (!aliases.contains(name)) names += (names.empty() ? "" : ", ") + name.get<std::string>();
  }
  field.reject("one of " + names);
}

Json normalize_boolean(const Json& value, const Field& field) {
  if (value.is_string()) {
    std::string text = value;
    for (char& c : text) c = std::tolower(static_cast<unsigned char>(c));
    if (text == "true" || text == "1") return true;
    if (text == "false" || text == "0") return false;
  }
  return field.boolean();
}

Json normalize_number(const Json& value, const Json& schema, const Field& field) {
  const bool needs_integer = schema["type"] == "integer";
  const std::string digits = value.is_string() ? value.get<std::string>() : "";
  const bool is_quoted =
      !digits.empty() && digits.find_first_not_of("0123456789+-.eE \t\r\n") == std::string::npos;
  const Json number = is_quoted ? Json::parse(digits, nullptr, /*allow_exceptions=*/false) : value;
  const Json &lowest = schema.at("minimum"), &highest = schema.at("maximum");
  const bool has_type = needs_integer ? number.is_number_integer() : number.is_number();
  if (!has_type || exact_value(number) < exact_value(lowest) ||
      exact_value(number) > exact_value(highest)) {
    field.reject(concat(needs_integer ? "an integer" : "a number", " from ", lowest.dump(), " to ",
                        highest.dump()));
  }
  return number;
}

Json normalize_string(const Json& value, const Json& schema, const Field& field) {
  if (!value.is_string()) {
    const bool is_secret = schema.value("writeOnly", false);
    if (is_secret) field.reject_unquoted("no string", "one in double quotes");
    field.reject("a string");
  }
  const std::string text = value;
  if (text.size() < schema.value("minLength", 0u)) field.reject("a non-empty string");
  if (schema.contains("pattern") && !matches(text, schema["pattern"])) {
    field.reject("a string that matches " + schema["pattern"].get<std::string>());
  }
  return value;
}

Json normalize_array(const Json& value, const Json& schema, const std::string& place) {
  const size_t count = Field(value, place).items(schema.value("minItems", 0u)).size();
  Json items = Json::array();
  for (size_t i = 0; i < count; ++i) {
    items.push_back(normalize(value[i], schema["items"], concat(place, '[', i, ']')));
  }
  return items;
}

Json normalize_object(const Json& value, const Json& schema, const std::string& place) {
  const Field field(value, place);
  for (const Json& key : schema.value("required", Json::array())) {
    field.required(key.get<std::string>().c_str());
  }
  Json object = Json::object();
  for (const auto& [key, property] : schema["properties"].items()) {
    const std::string inner_place = place + (place.back() == ':' ? " " : ".") + key;
    if (field.optional(key.c_str())) {
      object[key] = normalize(value[key], property, inner_place);
    } else if (property.contains("$ref")) {
      object[key] = normalize(Json::object(), property, inner_place);
    } else {
      object[key] = property.value("default", Json());
    }
  }
  return object;
}

Json normalize(const Json& value, const Json& unresolved, const std::string& place) {
  const Json& schema = resolve(unresolved);
  const Field field(value, place);
  const std::string type = schema.value("type", "");
  if (schema.contains("enum")) return normalize_choice(value, schema, field);
  if (type == "boolean") return normalize_boolean(value, field);
  if (type == "integer" || type == "number") return normalize_number(value, schema, field);
  if (type == "string") return normalize_string(value, schema, field);
  if (type == "array") return normalize_array(value, schema, place);
  if (type == "object") return normalize_object(value, schema, place);
  return Json();  // The key has no effect, whatever it holds.
}

}  // namespace

Json normalize_config(const Json& config, const std::string& path) {
  return normalize(config, root_schema(), path + ":");
}

}  // namespace hotrow
