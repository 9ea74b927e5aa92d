// Messages from places that have no caller to throw to. They go to Python's `logging` in a process
// that has imported hotrow, to Triton's log inside Triton, and to standard error elsewhere.
#pragma once

#include <string>

#include "core/base/error.h"

namespace hotrow {

HOTROW_API void log_info(const std::string& message) noexcept;
HOTROW_API void log_warning(const std::string& message) noexcept;
HOTROW_API void log_error(const std::string& message) noexcept;

// common/logs.py reads the other end of this socket.
HOTROW_API void send_log_to(int socket);

}  // namespace hotrow
