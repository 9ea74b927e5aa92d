#include "core/base/available_memory.h"

#include <algorithm>
#include <filesystem>
#include <fstream>
#include <map>

namespace hotrow {
namespace {

namespace fs = std::filesystem;

// The names of the files and counters in cgroup v1 or v2.
struct Hierarchy {
  const char *marker, *mount, *limit, *anonymous, *shared;
};
constexpr Hierarchy kHierarchies[] = {
    {":memory:", "sys/fs/cgroup/memory", "memory.limit_in_bytes", "total_rss", "total_shmem"},
    {"::", "sys/fs/cgroup", "memory.max", "anon", "shmem"}};

// Reads a file in which each line starts with a name and a number.
std::map<std::string, uint64_t> read_counters(const fs::path& path) {
  std::ifstream file(path);
  std::map<std::string, uint64_t> counters;
  uint64_t value;
  for (std::string name, unit; file >> name >> value && std::getline(file, unit);) {
    counters[name] = value;
  }
  return counters;
}

// Returns this process's cgroup, relative to the hierarchy's mount point. It is empty if there is
// none, or if the group is outside our namespace, where we cannot see its files.
std::optional<fs::path> own_group(const fs::path& root, const Hierarchy& hierarchy) {
  std::ifstream groups(root / "proc/self/cgroup");
  for (std::string line; std::getline(groups, line);) {
    const size_t colon = line.find(':'), slash = line.find('/');
    if (colon < slash && slash != line.npos &&
        line.substr(colon, slash - colon) == hierarchy.marker && line.find("/..") == line.npos) {
      return fs::path(line.substr(slash)).relative_path();
    }
  }
  return std::nullopt;
}

// The page cache counts towards a limit too, but is left out because Linux can evict it.
uint64_t room_in(const fs::path& group, const Hierarchy& hierarchy) {
  uint64_t limit;
  if (!(std::ifstream(group / hierarchy.limit) >> limit)) return UINT64_MAX;  // Absent, or "max".
  auto counters = read_counters(group / "memory.stat");
  return limit - std::min(limit, counters[hierarchy.anonymous] + counters[hierarchy.shared]);
}

}  // namespace

std::optional<uint64_t> available_memory(const std::string& root) {
  auto kibibytes = read_counters(fs::path(root) / "proc/meminfo");
  if (kibibytes.count("MemAvailable:") == 0) return std::nullopt;
  uint64_t room = kibibytes["MemAvailable:"] * 1024;
  for (const Hierarchy& hierarchy : kHierarchies) {
    const auto group = own_group(root, hierarchy);
    if (!group) continue;
    // The limit of every ancestor applies. That includes the mount point itself, because a
    // container may have its own group mounted there while /proc reports the group's path on the
    // host.
    fs::path folder = fs::path(root) / hierarchy.mount;
    room = std::min(room, room_in(folder, hierarchy));
    for (const fs::path& name : *group) {
      folder /= name;
      room = std::min(room, room_in(folder, hierarchy));
    }
  }
  return room;
}

}  // namespace hotrow
