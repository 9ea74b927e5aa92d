#include "core/base/json_field.h"

#include "core/base/file.h"

namespace hotrow {
namespace {

// common/document.py has the same limits. Depth is limited because printing a value is recursive.
constexpr uint64_t kMostBytes = 64 << 20;
constexpr int kMostDepth = 64;
constexpr size_t kLongestCause = 300;

}  // namespace

Json read_json(const std::string& path) {
  const InputFile file(path);
  if (file.size() > kMostBytes) {
    fail(path, ": found ", file.size(), " bytes of JSON, expected at most ", kMostBytes);
  }
  const std::string bytes = file.read_all();
  const auto limit_depth = [&](int depth, Json::parse_event_t event, Json&) {
    const bool opens =
        event == Json::parse_event_t::object_start || event == Json::parse_event_t::array_start;
    if (opens && depth >= kMostDepth) {
      fail(path, ": found deeper nesting, expected at most ", kMostDepth, " levels");
    }
    return true;
  };
  const bool little_endian = bytes.rfind("\xFF\xFE", 0) == 0;
  try {
    if (!little_endian && bytes.rfind("\xFE\xFF", 0) != 0) return Json::parse(bytes, limit_depth);
    std::u16string text;
    for (size_t at = 2; at + 1 < bytes.size(); at += 2) {
      text += uint8_t(bytes[at + little_endian]) << 8 | uint8_t(bytes[at + !little_endian]);
    }
    return Json::parse(text, limit_depth);
  } catch (const Json::exception& error) {
    // The parser quotes what it last read, which may be a password or binary data, so cut that off.
    const std::string cause = error.what();
    fail(path,
         ": not valid JSON: ", cause.substr(0, std::min(cause.find("; last read"), kLongestCause)));
  }
}

}  // namespace hotrow
