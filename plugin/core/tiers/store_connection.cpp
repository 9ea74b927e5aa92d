// The protocol. A request is a RequestHeader followed by the table's tag, and carries the
// descriptor of a shared buffer. The buffer holds the int64 keys, then one int32 for each key,
// which the store sets to the number of its row or to -1, and then room for the rows. The reply is
// a ReplyHeader followed by an error message.
//
// A request without keys waits until the store has `min_version`. One that is all zeros is a health
// check, whose error message says why the databases cannot answer.
#include "core/tiers/store_connection.h"

#include <poll.h>
#include <sys/mman.h>
#include <sys/socket.h>
#include <sys/un.h>
#include <unistd.h>

#include <algorithm>
#include <cstring>
#include <utility>

#include "core/base/error.h"

namespace hotrow {
namespace {

constexpr uint64_t kMinBufferBytes = 1 << 20;

struct RequestHeader {
  uint64_t key_count;
  uint64_t min_version;
  uint32_t width;
  uint32_t tag_bytes;
};

struct __attribute__((packed)) ReplyHeader {
  uint64_t lineage;
  uint64_t version;
  uint32_t error_bytes;
};

[[noreturn]] void fail_with_errno() { fail(std::strerror(errno)); }

}  // namespace

// Delegating makes the destructor run, and close the descriptors, if this throws.
StoreConnection::StoreConnection(const std::string& socket_path) : StoreConnection() {
  process_ = getpid();
  sockaddr_un address{AF_UNIX, {}};
  socket_path.copy(address.sun_path, sizeof address.sun_path - 1);
  socket_ = socket(AF_UNIX, SOCK_STREAM | SOCK_CLOEXEC | SOCK_NONBLOCK, 0);
  memory_ = memfd_create("store-buffer", MFD_CLOEXEC);
  if (socket_ < 0 || memory_ < 0 ||
      connect(socket_, reinterpret_cast<sockaddr*>(&address), sizeof address) != 0) {
    fail_with_errno();
  }
}

StoreConnection::~StoreConnection() {
  if (buffer_) munmap(buffer_, buffer_bytes_);
  if (memory_ >= 0) close(memory_);
  if (socket_ >= 0) close(socket_);
}

bool StoreConnection::belongs_to_this_process() const { return process_ == getpid(); }

void StoreConnection::send_lookup(const std::string& tag, const std::vector<int64_t>& keys,
                                  uint32_t width, uint64_t min_version) {
  reserve(keys.size() * (sizeof(int64_t) + sizeof(int32_t) + width * sizeof(float)));
  std::copy(keys.begin(), keys.end(), static_cast<int64_t*>(buffer_));
  const RequestHeader header{keys.size(), min_version, width, static_cast<uint32_t>(tag.size())};
  send(&header, sizeof header, tag);
}

void StoreConnection::send_health_check() {
  const RequestHeader header{};
  send(&header, sizeof header, "");
}

bool StoreConnection::wait_for_reply(Clock::time_point deadline) const {
  while (true) {
    const auto left = std::chrono::ceil<std::chrono::milliseconds>(deadline - Clock::now());
    pollfd watched{socket_, POLLIN, 0};
    const int ready = poll(&watched, 1, std::max<int64_t>(left.count(), 0));
    if (ready >= 0) return ready > 0;
    if (errno != EINTR) fail_with_errno();
  }
}

StoreConnection::Reply StoreConnection::receive(Clock::time_point deadline) const {
  ReplyHeader header;
  receive_bytes(&header, sizeof header, deadline);
  Reply reply{header.lineage, header.version, std::string(header.error_bytes, '\0')};
  receive_bytes(reply.error.data(), reply.error.size(), deadline);
  return reply;
}

const int32_t* StoreConnection::row_numbers(uint64_t key_count) const {
  return reinterpret_cast<const int32_t*>(static_cast<int64_t*>(buffer_) + key_count);
}

const float* StoreConnection::rows(uint64_t key_count) const {
  return reinterpret_cast<const float*>(row_numbers(key_count) + key_count);
}

void StoreConnection::reserve(uint64_t bytes) {
  if (buffer_ && bytes <= buffer_bytes_) return;
  if (buffer_) munmap(std::exchange(buffer_, nullptr), buffer_bytes_);
  buffer_bytes_ = std::max(kMinBufferBytes, 2 * bytes);
  if (ftruncate(memory_, buffer_bytes_) != 0) fail_with_errno();
  void* address = mmap(nullptr, buffer_bytes_, PROT_READ | PROT_WRITE, MAP_SHARED, memory_, 0);
  if (address == MAP_FAILED) fail_with_errno();
  buffer_ = address;
}

void StoreConnection::send(const void* header, size_t header_bytes, const std::string& tag) const {
  iovec parts[] = {{const_cast<void*>(header), header_bytes},
                   {const_cast<char*>(tag.data()), tag.size()}};
  alignas(cmsghdr) char control[CMSG_SPACE(sizeof memory_)] = {};
  msghdr message{nullptr, 0, parts, 2, control, sizeof control, 0};
  cmsghdr* rights = CMSG_FIRSTHDR(&message);
  rights->cmsg_len = CMSG_LEN(sizeof memory_);
  rights->cmsg_level = SOL_SOCKET;
  rights->cmsg_type = SCM_RIGHTS;
  std::memcpy(CMSG_DATA(rights), &memory_, sizeof memory_);
  if (sendmsg(socket_, &message, MSG_NOSIGNAL) < 0) fail_with_errno();
}

void StoreConnection::receive_bytes(void* out, uint64_t bytes, Clock::time_point deadline) const {
  char* cursor = static_cast<char*>(out);
  while (bytes > 0) {
    const ssize_t received = recv(socket_, cursor, bytes, 0);
    if (received > 0) {
      cursor += received;
      bytes -= received;
    } else if (received == 0) {
      fail("it has stopped");
    } else if (errno != EINTR && errno != EAGAIN) {
      fail_with_errno();
    } else if (!wait_for_reply(deadline)) {
      fail("no answer within store_timeout_ms");
    }
  }
}

}  // namespace hotrow
