#include "core/base/process.h"

#include <unistd.h>

#include <algorithm>
#include <cerrno>
#include <csignal>
#include <cstdlib>
#include <filesystem>
#include <fstream>
#include <optional>

#include "core/base/error.h"

namespace hotrow {
namespace {

struct Status {
  bool has_ended;
  pid_t parent;
  uint64_t start_time;
};

std::optional<Status> read_status(pid_t process) {
  std::string line;
  std::getline(std::ifstream(concat("/proc/", process, "/stat")), line, '\0');
  // The fields follow the program's name, which may hold any character.
  std::istringstream fields(line.substr(line.rfind(')') + 1));
  Status status{};
  std::string state, skipped;
  fields >> state >> status.parent;
  for (int field = 5; field < 22; ++field) fields >> skipped;
  if (!(fields >> status.start_time)) return std::nullopt;
  status.has_ended = state == "Z" || state == "X";
  return status;
}

}  // namespace

std::vector<pid_t> related_processes() {
  std::vector<pid_t> owners, related{getpid()};
  const char* variable = std::getenv("HOTROW_TABLE_OWNER");
  std::istringstream list(variable ? variable : "");
  for (std::string id; std::getline(list, id, ':');) owners.push_back(std::atoi(id.c_str()));
  if (owners.empty()) return related;

  related.insert(related.end(), owners.begin(), owners.end());
  std::error_code error;
  for (std::filesystem::directory_iterator folder("/proc", error), end; !error && folder != end;
       folder.increment(error)) {
    const pid_t process = std::atoi(folder->path().filename().c_str());
    const auto status = process > 0 && process != getpid() ? read_status(process) : std::nullopt;
    if (status && std::count(owners.begin(), owners.end(), status->parent)) {
      related.push_back(process);
    }
  }
  return related;
}

uint64_t process_stamp(pid_t process) {
  const auto status = read_status(process);
  if (status && status->has_ended) return 0;
  if (status) return uint64_t(process) << 32 | uint32_t(status->start_time);
  // The read also fails when we are out of file descriptors, and then the process may be alive.
  if (kill(process, 0) != 0 && errno == ESRCH) return 0;
  fail("cannot read /proc/", process, "/stat");
}

}  // namespace hotrow
