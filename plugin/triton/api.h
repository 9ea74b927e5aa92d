// The few calls of Triton's C API that we use, in our own words. They are found at run time, so
// nothing links to Triton, and outside it they are simply missing.
#pragma once

#include <dlfcn.h>

#include <cstdint>
#include <string>
#include <utility>
#include <vector>

#include "core/base/error.h"

namespace hotrow::triton {

struct Failure;  // Null for success.
struct Family;
struct Message;
struct Parameter;
struct Request;
struct Series;
struct Server;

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

inline bool is_present() { return dlsym(RTLD_DEFAULT, "TRITONSERVER_MetricFamilyNew") != nullptr; }

using Labels = std::vector<std::pair<std::string, std::string>>;

// A counter on Triton's metrics port. It stays there for good, so that it never seems to go back.
class Counter {
 public:
  Counter(const std::string& name, const char* description, const Labels& labels) {
    constexpr int kCounterKind = 0, kTextParameter = 0;
    Family* family = nullptr;
    call_checked("TRITONSERVER_MetricFamilyNew", &family, kCounterKind, name.c_str(), description);
    std::vector<Parameter*> made;
    for (const auto& [key, value] : labels) {
      made.push_back(call<Parameter*>("TRITONSERVER_ParameterNew", key.c_str(), kTextParameter,
                                      value.c_str()));
    }
    call_checked("TRITONSERVER_MetricNew", &series_, family, made.data(), uint64_t{made.size()});
    for (Parameter* parameter : made) call<void>("TRITONSERVER_ParameterDelete", parameter);
  }

  // Found once: the gate counts refusals under its mutex, and dlsym takes the loader's lock.
  void add(double amount) const {
    static const auto increment =
        find_function<Failure*, Series*, double>("TRITONSERVER_MetricIncrement");
    check(increment(series_, amount));
  }

 private:
  Series* series_ = nullptr;
};

}  // namespace hotrow::triton
