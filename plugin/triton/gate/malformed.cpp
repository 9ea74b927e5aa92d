// Triton's HTTP service reports JSON that it cannot read as an internal error, which is status 500.
// Such a request is the caller's fault, and must not look like a failing server.
#include <string_view>

#include "triton/gate/gate.h"

namespace hotrow::triton {

int code_for_caller(int code, const char* message) {
  constexpr int kInternal = 1, kInvalidArgument = 3;
  constexpr std::string_view kMalformed[] = {
      "failed to parse the request JSON buffer",    "attempt to access JSON non-",
      "attempt to access non-existing array index", "attempt to access non-existing object member",
      "attempt to get members for non-object",      "does not match true shape"};
  if (code != kInternal || !message) return code;
  for (const std::string_view phrase : kMalformed) {
    if (std::string_view(message).find(phrase) != std::string_view::npos) return kInvalidArgument;
  }
  return code;
}

}  // namespace hotrow::triton
