// The library does not link to TensorRT. It looks for one at run time, and does nothing without.
#include "tensorrt/registration.h"

#include <dlfcn.h>

#include <atomic>
#include <cerrno>
#include <cstdlib>
#include <cstring>
#include <mutex>
#include <set>
#include <string>

#include "core/base/log.h"
#include "tensorrt/plugin.h"

namespace hotrow {
namespace {

constexpr const char* kRtxLibrary = "libtensorrt_rtx.so.1";
constexpr const char* kFullLibraries[] = {"libnvinfer.so.11", "libnvinfer.so.10", kRtxLibrary};
// Each has a registry of its own. Triton links to neither, so they are never opened for it.
constexpr const char* kLeanLibraries[] = {"libnvinfer_lean.so.11", "libnvinfer_lean.so.10"};

std::atomic<bool> has_registered = false;

const Creators& plugin_creators() {
  static const auto& creators = *new Creators(make_creators(""));
  return creators;
}

template <typename Result>
Result call(void* library, const char* name) {
  const auto function = reinterpret_cast<Result (*)()>(dlsym(library, name));
  if (!function) fail("the library has no ", name, ", so it is not TensorRT");
  return function();
}

int register_creator_slot(void* library) {
  // Major, minor and patch, two digits each. TensorRT-RTX counts from 1.0.
  const int32_t version = call<int32_t>(library, "getInferLibVersion");
  const int32_t major = version / 10000;
  if (major == 10) return trt::kRegisterCreatorSlot10;
  if (major == 11 || (major == 1 && version >= 10700)) return trt::kRegisterCreatorSlot11;
  fail("found TensorRT version ", version, ", expected 10 or 11, or TensorRT-RTX 1.7 or later");
}

void register_with(void* library) {
  static auto& mutex = *new std::mutex;
  static auto& done = *new std::set<void*>;
  const int slot = register_creator_slot(library);
  void* registry = call<void*>(library, "getPluginRegistry");
  const std::lock_guard lock(mutex);
  if (!registry || !done.insert(registry).second) return;
  using RegisterCreator = bool (*)(void* self, trt::IPluginCreatorInterface*, const char* space);
  const RegisterCreator register_creator = (*static_cast<RegisterCreator**>(registry))[slot];
  for (trt::IPluginCreatorInterface* creator : plugin_creators()) {
    if (!register_creator(registry, creator, "")) fail("another library has registered its name");
  }
  has_registered = true;
}

void try_register(const char* name, int flags) noexcept {
  try {
    if (void* library = dlopen(name, RTLD_LAZY | flags)) register_with(library);
  } catch (const std::exception& error) {
    log_error(concat("cannot register a plugin with ", name, ": ", error.what()));
  }
}

// See rtx_alias/alias.cpp. The alias is installed beside this library.
void load_rtx_alias() noexcept {
  if (!dlopen(kRtxLibrary, RTLD_LAZY | RTLD_NOLOAD)) return;
  Dl_info self;
  if (!dladdr(&has_registered, &self)) return;
  const std::string path = self.dli_fname;
  const std::string alias = path.substr(0, path.rfind('/') + 1) + "libhotrow_rtx_alias.so";
  // A copy of this library alone still runs engines, so a missing alias is not an error.
  dlopen(alias.c_str(), RTLD_LAZY);
}

__attribute__((constructor)) void register_on_load() {
  // When preloaded into Triton, this runs before the TensorRT backend loads, so it opens TensorRT.
  // LD_PRELOAD also reaches every shell and stub that Triton starts, where it must do no work.
  const char* chosen = std::getenv("HOTROW_TENSORRT_LIBRARY");
  if (chosen && *chosen) {
    if (!dlopen(chosen, RTLD_LAZY)) log_error(concat("HOTROW_TENSORRT_LIBRARY: ", dlerror()));
    try_register(chosen, RTLD_NOLOAD);
  } else if (std::strcmp(program_invocation_short_name, "tritonserver") == 0) {
    for (const char* name : kFullLibraries) try_register(name, 0);
  }
  register_plugins();
}

}  // namespace

void register_plugins() noexcept {
  for (const char* name : kFullLibraries) try_register(name, RTLD_NOLOAD);
  for (const char* name : kLeanLibraries) try_register(name, RTLD_NOLOAD);
  load_rtx_alias();
  dlerror();  // Leave no stale message for the host program to find.
}

// The entry points of a TensorRT plugin library, for IPluginRegistry::loadLibrary.
extern "C" HOTROW_API trt::IPluginCreatorInterface* const* getCreators(int32_t& count) {
  // loadLibrary fails on an empty list, and on a creator that is registered already, as ours are if
  // the library found TensorRT as it loaded. In that case it gets copies in another namespace.
  static const auto& copies = *new Creators(make_creators("hotrow"));
  count = copies.size();
  load_rtx_alias();
  dlerror();
  return (has_registered ? copies : plugin_creators()).data();
}

// ILogger's layout differs between TensorRT versions, so messages go through log.h instead.
extern "C" HOTROW_API void setLoggerFinder(void*) {}

}  // namespace hotrow
