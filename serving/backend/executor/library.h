// Finds a function in a shared library that is only known at run time.
#pragma once

#include <dlfcn.h>

#include <string>

#include "core/base/error.h"

namespace hotrow::executor {

// The library stays loaded for good, because its threads and destructors may outlive a model.
template <typename Function>
Function* function_in(const std::string& path, const char* name) {
  void* library = dlopen(path.c_str(), RTLD_NOW | RTLD_LOCAL);
  void* function = library ? dlsym(library, name) : nullptr;
  if (!function) fail("cannot load ", path, ": ", dlerror());
  return reinterpret_cast<Function*>(function);
}

}  // namespace hotrow::executor
