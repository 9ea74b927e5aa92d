#pragma once

#include <sstream>
#include <stdexcept>
#include <string>

// The library hides its symbols; this marks the ones that the Python module links to.
#define HOTROW_API __attribute__((visibility("default")))

#ifdef __CUDACC__
#define HOTROW_HOST_DEVICE __host__ __device__
#else
#define HOTROW_HOST_DEVICE
#endif

namespace hotrow {

// A failure whose message is fit to show to a user.
class HOTROW_API Error : public std::runtime_error {
 public:
  using std::runtime_error::runtime_error;
};

// An outside store has failed, so the same request may succeed later.
class HOTROW_API StoreError : public Error {
 public:
  using Error::Error;
};

// A CUDA call has failed. The request is not at fault, and the process may need to be replaced.
class HOTROW_API DeviceError : public Error {
 public:
  using Error::Error;
};

template <typename... Parts>
std::string concat(const Parts&... parts) {
  std::ostringstream text;
  (text << ... << parts);
  return text.str();
}

template <typename... Parts>
[[noreturn]] void fail(const Parts&... parts) {
  throw Error(concat(parts...));
}

}  // namespace hotrow
