// Preloaded into a command, to fail one of its changes to the files under FAULT_FOLDER.
//
// Each change adds a line to FAULT_LOG, which the command's processes share. At change number
// FAULT_AT, FAULT_KIND "kill" kills the process group, and "full" fills the disk for good.
#include <dlfcn.h>
#include <fcntl.h>
#include <signal.h>
#include <sys/stat.h>
#include <sys/syscall.h>
#include <unistd.h>

#include <cerrno>
#include <climits>
#include <cstdio>
#include <cstdlib>
#include <cstring>
#include <string>

namespace {

constexpr size_t kLineBytes = 16;

std::string path_of(int descriptor) {
  char path[PATH_MAX];
  const std::string link = "/proc/self/fd/" + std::to_string(descriptor);
  const ssize_t length = readlink(link.c_str(), path, sizeof path);
  return std::string(path, length > 0 ? length : 0);
}

// Returns whether the call is to fail for lack of space.
bool is_refused(const char* call, const std::string& path, bool needs_space) {
  static const char* const folder = std::getenv("FAULT_FOLDER");
  if (!folder || path.rfind(folder, 0) != 0) return false;
  char line[kLineBytes + 1];
  std::snprintf(line, sizeof line, "%-15s\n", call);
  const int log = open(std::getenv("FAULT_LOG"), O_WRONLY | O_APPEND | O_CLOEXEC);
  syscall(SYS_write, log, line, kLineBytes);
  const long number = lseek(log, 0, SEEK_CUR) / kLineBytes - 1;
  close(log);
  if (number < std::atol(std::getenv("FAULT_AT"))) return false;
  if (std::strcmp(std::getenv("FAULT_KIND"), "kill") == 0) kill(0, SIGKILL);
  errno = ENOSPC;
  return needs_space;
}

}  // namespace

#define FAULTY(result, name, parameters, arguments, path, needs_space, failure)               \
  extern "C" result name parameters {                                                         \
    static const auto real = reinterpret_cast<result(*) parameters>(dlsym(RTLD_NEXT, #name)); \
    return is_refused(#name, path, needs_space) ? failure : real arguments;                   \
  }

FAULTY(ssize_t, write, (int file, const void* data, size_t bytes), (file, data, bytes),
       path_of(file), true, -1)
FAULTY(ssize_t, pwrite64, (int file, const void* data, size_t bytes, off64_t at),
       (file, data, bytes, at), path_of(file), true, -1)
FAULTY(size_t, fwrite, (const void* data, size_t size, size_t count, FILE* file),
       (data, size, count, file), path_of(fileno(file)), true, 0)
FAULTY(int, fsync, (int file), (file), path_of(file), true, -1)
FAULTY(int, mkdir, (const char* path, mode_t mode), (path, mode), path, access(path, F_OK) != 0, -1)
FAULTY(int, rmdir, (const char* path), (path), path, false, -1)
FAULTY(int, rename, (const char* from, const char* to), (from, to), to, false, -1)
FAULTY(int, renameat2, (int here, const char* from, int there, const char* to, unsigned flags),
       (here, from, there, to, flags), to, false, -1)
