#include "core/base/segment.h"

#include <fcntl.h>
#include <sys/file.h>
#include <sys/mman.h>
#include <sys/stat.h>
#include <unistd.h>

#include <cerrno>
#include <cstring>
#include <filesystem>

#include "core/base/available_memory.h"
#include "core/base/parallel.h"
#include "core/base/process.h"

namespace hotrow {
namespace {

namespace fs = std::filesystem;

// A segment is sealed when it is published, so the seals also show that it is complete.
constexpr int kPublishedSeals = F_SEAL_SHRINK | F_SEAL_GROW;
// MADV_POPULATE_WRITE and MADV_COLLAPSE, which older C libraries do not name.
constexpr int kPopulateWrite = 23, kCollapse = 25;
constexpr uint64_t kHugePage = 2 << 20;

// Huge pages can back a mapping only if it starts on their boundary.
void* map_aligned(int descriptor, uint64_t bytes) {
  void* room = mmap(nullptr, bytes + kHugePage, PROT_NONE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
  if (room == MAP_FAILED) return room;
  const uint64_t lead = -reinterpret_cast<uintptr_t>(room) % kHugePage;
  char* start = static_cast<char*>(room) + lead;
  if (lead > 0) munmap(room, lead);
  munmap(start + bytes, kHugePage - lead);
  return mmap(start, bytes, PROT_READ | PROT_WRITE, MAP_SHARED | MAP_FIXED, descriptor, 0);
}

[[noreturn]] void fail_to_allocate(uint64_t bytes, const std::string& cause) {
  fail("cannot allocate ", bytes, " bytes of shared host memory: ", cause,
       ". Free some memory, or choose a smaller format in embedding_storage_per_table");
}

// Linux grants any size and kills the process once memory runs out, so check beforehand.
void check_available(uint64_t bytes) {
  if (const auto available = available_memory(); available && bytes > *available) {
    fail_to_allocate(bytes, concat(*available, " are available to this process"));
  }
}

}  // namespace

Segment::Segment(int descriptor, uint64_t bytes) : descriptor_(descriptor), bytes_(bytes) {
  void* address = map_aligned(descriptor, bytes);
  if (address == MAP_FAILED) {
    const int cause = errno;
    close(descriptor);
    fail_to_allocate(bytes, std::strerror(cause));
  }
  data_ = static_cast<std::byte*>(address);
}

Segment::~Segment() {
  munmap(data_, bytes_);
  close(descriptor_);
}

std::unique_ptr<Segment> Segment::create(const std::string& name, uint64_t bytes) {
  check_available(bytes);
  const int descriptor = memfd_create(name.c_str(), MFD_CLOEXEC | MFD_ALLOW_SEALING);
  if (descriptor < 0) fail_to_allocate(bytes, std::strerror(errno));
  std::unique_ptr<Segment> segment(new Segment(descriptor, bytes));
  if (ftruncate(descriptor, bytes) != 0) fail_to_allocate(bytes, std::strerror(errno));
  segment->populate();
  return segment;
}

std::unique_ptr<Segment> Segment::attach(const NameFilter& wanted, const Filter& accepts) {
  constexpr std::string_view kPrefix = "/memfd:", kSuffix = " (deleted)";
  std::error_code error, ignored;
  for (const pid_t process : related_processes()) {
    // The process may end during the iteration, and a range-for would then throw.
    for (fs::directory_iterator link(concat("/proc/", process, "/fd"), error), end;
         !error && link != end; link.increment(error)) {
      const std::string target = fs::read_symlink(*link, ignored);
      if (target.rfind(kPrefix, 0) != 0 || target.size() < kPrefix.size() + kSuffix.size()) {
        continue;
      }
      const std::string name =
          target.substr(kPrefix.size(), target.size() - kPrefix.size() - kSuffix.size());
      const int descriptor = wanted(name) ? open(link->path().c_str(), O_RDWR | O_CLOEXEC) : -1;
      if (descriptor < 0) continue;
      // The holder may have reused the descriptor's number meanwhile, so check what was opened.
      if (fs::read_symlink(concat("/proc/self/fd/", descriptor), ignored) != target ||
          (fcntl(descriptor, F_GET_SEALS) & kPublishedSeals) != kPublishedSeals) {
        close(descriptor);
        continue;
      }
      std::unique_ptr<Segment> segment(new Segment(descriptor, lseek(descriptor, 0, SEEK_END)));
      if (accepts(*segment)) return segment;
    }
  }
  return nullptr;
}

// A GPU's random reads of host rows are limited by TLB misses and not by bandwidth, so a table
// should be backed by 2 MB huge pages. MADV_COLLAPSE does that even where transparent huge pages
// are off for shared memory, as they are by default. Older kernels refuse either madvise call, and
// then supply small pages on first use.
void Segment::populate() const {
  parallel_for((bytes_ + kHugePage - 1) / kHugePage, [&](uint64_t page, bool) {
    std::byte* start = data_ + page * kHugePage;
    const uint64_t length = std::min(kHugePage, bytes_ - page * kHugePage);
    *start = std::byte{0};  // A range with no page at all cannot be collapsed.
    madvise(start, length, kCollapse);
    if (madvise(start, length, kPopulateWrite) != 0 && errno == ENOMEM) {
      fail_to_allocate(bytes_, std::strerror(errno));
    }
  });
}

uint32_t Segment::id() const {
  struct stat status{};
  fstat(descriptor_, &status);
  return status.st_ino;
}

// Each Segment has its own open file description, so its flock is independent of all others.
bool Segment::take_lease() const { return flock(descriptor_, LOCK_SH | LOCK_NB) == 0; }

bool Segment::has_leases() const {
  return flock(descriptor_, LOCK_EX | LOCK_NB) != 0 && errno == EWOULDBLOCK;
}

void Segment::wait_for_leases() const {
  while (flock(descriptor_, LOCK_EX) != 0 && errno == EINTR) continue;
}

void Segment::publish() const {
  if (fcntl(descriptor_, F_ADD_SEALS, kPublishedSeals) != 0) {
    fail("cannot seal a shared memory segment: ", std::strerror(errno));
  }
}

}  // namespace hotrow
