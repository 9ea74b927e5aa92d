// How the plugin finds an engine's tables.
#include <cstdlib>
#include <filesystem>

#include "core/base/json_field.h"
#include "core/config/config.h"

namespace hotrow {
namespace {

namespace fs = std::filesystem;

bool is_bundle(const fs::path& folder, const std::string& id) {
  try {
    const Json manifest = read_json(folder / "manifest.json");
    const Field root(manifest, "manifest.json:");
    return root.required("id").text() == id;
  } catch (const Error&) {
    return false;  // An unrelated or damaged folder must not fail this load.
  }
}

}  // namespace

std::string locate_config(const std::string& bundle_id, const std::string& ps_config_file) {
  if (bundle_id.empty()) return ps_config_file;
  const char* variable = std::getenv("HOTROW_BUNDLES");
  const std::string search_path = variable ? variable : "";
  std::istringstream folders(search_path);
  std::error_code ignored;
  for (std::string folder; std::getline(folders, folder, ':');) {
    if (is_bundle(folder, bundle_id)) return fs::path(folder) / "hps.json";
    for (const auto& child : fs::directory_iterator(folder, ignored)) {
      if (is_bundle(child, bundle_id)) return child.path() / "hps.json";
    }
  }
  // A relative path could lead to another bundle's hps.json in the working folder.
  const fs::path literal(ps_config_file);
  if (literal.is_absolute() || is_bundle(fs::absolute(literal).parent_path(), bundle_id)) {
    return ps_config_file;
  }
  fail("found no bundle with id ", bundle_id, " in HOTROW_BUNDLES='", search_path,
       "'. Add the bundle's folder to that variable");
}

}  // namespace hotrow
