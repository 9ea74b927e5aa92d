// libhotrow_gate.so is preloaded into Triton, where it stands between the HTTP and gRPC services
// and a few calls of the C API. It is a library of its own because libhps_plugin.so, which is
// loaded into other programs too, exports only its own names.
#pragma once

#include "triton/api.h"

// Triton's own function, in place of ours of the same name and type.
#define TRITONS(name) reinterpret_cast<decltype(&name)>(dlsym(RTLD_NEXT, #name))

namespace hotrow::triton {

inline Failure* unavailable(const std::string& reason) {
  constexpr int kUnavailable = 4;
  return call<Failure*>("TRITONSERVER_ErrorNew", kUnavailable, reason.c_str());
}

// Frees the message.
inline std::string text_of(Message* message) {
  const char* text = nullptr;
  size_t size = 0;
  call_checked("TRITONSERVER_MessageSerializeToJson", message, &text, &size);
  std::string copy(text, size);
  call_checked("TRITONSERVER_MessageDelete", message);
  return copy;
}

}  // namespace hotrow::triton
