// The few calls of Triton's C API that we use, in our own words. They are found at run time, so
// nothing links to Triton, and outside it they are simply missing.
#pragma once

#include <dlfcn.h>

#include <cstdint>
#include <string>

#include "core/base/error.h"

namespace hotrow::triton {

struct Failure;  // Null for success.
struct Message;
struct Parameter;
struct Request;
struct Server;

// The caller sees this as HTTP 503 or gRPC's UNAVAILABLE, and may retry.
constexpr int kUnavailableCode = 4;
// The parameter in which a reply names the version that gave it. bundle/outputs.py has it too.
constexpr const char* kVersionParameter = "hotrow_version";

// Every Triton 2.x has each function that is named in this folder.
template <typename Result, typename... Arguments>
auto find_function(const char* name) {
  const auto function = reinterpret_cast<Result (*)(Arguments...)>(dlsym(RTLD_DEFAULT, name));
  if (!function) fail("this process has no ", name);
  return function;
}

template <typename Result, typename... Arguments>
Result call(const char* name, Arguments... arguments) {
  return find_function<Result, Arguments...>(name)(arguments...);
}

inline void check(Failure* failure) {
  if (!failure) return;
  const std::string message = call<const char*>("TRITONSERVER_ErrorMessage", failure);
  call<void>("TRITONSERVER_ErrorDelete", failure);
  fail(message);
}

template <typename... Arguments>
void call_checked(const char* name, Arguments... arguments) {
  check(call<Failure*>(name, arguments...));
}

// Returns the message as JSON text, and frees it.
inline std::string text_of(Message* message) {
  const char* text = nullptr;
  size_t size = 0;
  call_checked("TRITONSERVER_MessageSerializeToJson", message, &text, &size);
  std::string copy(text, size);
  call_checked("TRITONSERVER_MessageDelete", message);
  return copy;
}

}  // namespace hotrow::triton
