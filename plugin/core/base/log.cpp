#include "core/base/log.h"

#include <dlfcn.h>
#include <sys/socket.h>

#include <atomic>
#include <cstdio>

namespace hotrow {
namespace {

struct Level {
  char in_python;
  int in_triton;
};
constexpr Level kInfo{20, 0}, kWarning{30, 1}, kError{40, 2};

std::atomic<int> python_socket{-1};

bool send_to_python(Level level, const std::string& message) {
  const std::string datagram = level.in_python + message;
  return send(python_socket, datagram.data(), datagram.size(), MSG_DONTWAIT | MSG_NOSIGNAL) >= 0;
}

bool send_to_triton(Level level, const std::string& message) {
  using LogMessage = void* (*)(int level, const char* file, int line, const char* message);
  const auto write = reinterpret_cast<LogMessage>(dlsym(RTLD_DEFAULT, "TRITONSERVER_LogMessage"));
  return write && !write(level.in_triton, "hotrow", 0, message.c_str());
}

void log(Level level, const std::string& message) {
  if (send_to_python(level, message) || send_to_triton(level, message)) return;
  std::fprintf(stderr, "hotrow: %s\n", message.c_str());
}

}  // namespace

void log_info(const std::string& message) noexcept { log(kInfo, message); }
void log_warning(const std::string& message) noexcept { log(kWarning, message); }
void log_error(const std::string& message) noexcept { log(kError, message); }

void send_log_to(int socket) { python_socket = socket; }

}  // namespace hotrow
