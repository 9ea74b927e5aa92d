#include "core/tiers/store_client.h"

#include <poll.h>
#include <sys/mman.h>
#include <sys/socket.h>
#include <sys/stat.h>
#include <sys/un.h>
#include <unistd.h>

#include <chrono>
#include <cstring>
#include <filesystem>
#include <utility>

#include "core/base/checksum.h"
#include "core/base/file.h"

namespace hotrow {
namespace {

using Clock = std::chrono::steady_clock;

// Part of the socket's name, so that builds that disagree never meet.
constexpr int kProtocolVersion = 1;
constexpr uint64_t kSmallestBuffer = 1 << 20;

// Comes with the descriptor of a buffer, and is followed by the table's tag. The buffer holds the
// int64 keys, then for each an int32 that the store sets to its row's number or -1, then room for
// the rows. The reply is a uint32 length and an error message of that length: none for success.
struct Request {
  uint64_t keys;
  uint32_t width;
  uint32_t tag_bytes;
};

[[noreturn]] void fail_with_errno() { fail(std::strerror(errno)); }

}  // namespace

std::string store_socket(const TableConfig& config) {
  const std::string folder = concat("/tmp/hotrow-", geteuid());
  mkdir(folder.c_str(), 0700);
  struct stat status;
  if (lstat(folder.c_str(), &status) != 0 || !S_ISDIR(status.st_mode) ||
      status.st_uid != geteuid() || (status.st_mode & 077) != 0) {
    fail(folder, ": expected a folder that only this user can enter, for the store's socket");
  }
  std::string identity = config.store->description;
  std::error_code ignored;
  for (const std::string& table : config.store->folders) {
    identity += concat(std::filesystem::weakly_canonical(table, ignored),
                       identity_of(table + "/key"), identity_of(table + "/emb_vector"));
  }
  return concat(folder, "/store", kProtocolVersion, '-', std::hex, hash_text(identity));
}

// Rows cross in shared memory. A connection that has failed is never used again, so a late answer
// cannot be taken for the next one.
class StoreClient::Connection {
 public:
  Connection() = default;
  Connection(const Connection&) = delete;
  Connection& operator=(const Connection&) = delete;
  ~Connection() {
    if (buffer_) munmap(buffer_, buffer_bytes_);
    close(memory_);
    close(socket_);
  }

  void open(const std::string& path) {
    sockaddr_un address{AF_UNIX, {}};
    path.copy(address.sun_path, sizeof address.sun_path - 1);
    socket_ = socket(AF_UNIX, SOCK_STREAM | SOCK_CLOEXEC | SOCK_NONBLOCK, 0);
    memory_ = memfd_create("store-buffer", MFD_CLOEXEC);
    if (socket_ < 0 || memory_ < 0 ||
        connect(socket_, reinterpret_cast<sockaddr*>(&address), sizeof address) != 0) {
      fail_with_errno();
    }
  }

  // An idle connection has nothing to read, unless the store has closed it.
  bool is_usable() const {
    pollfd watched{socket_, POLLIN, 0};
    return process_ == getpid() && poll(&watched, 1, 0) == 0;
  }

  // Returns the store's error message, if any.
  std::string ask(const std::string& tag, const std::vector<int64_t>& keys, uint32_t width,
                  uint64_t timeout_ms) {
    reserve(keys.size() * (sizeof(int64_t) + sizeof(int32_t) + width * sizeof(float)));
    std::memcpy(buffer_, keys.data(), keys.size() * sizeof(int64_t));
    send({keys.size(), width, static_cast<uint32_t>(tag.size())}, tag);
    const Clock::time_point deadline = Clock::now() + std::chrono::milliseconds(timeout_ms);
    uint32_t length;
    receive(&length, sizeof length, deadline);
    std::string message(length, '\0');
    receive(message.data(), length, deadline);
    return message;
  }

  const int32_t* row_numbers(uint64_t keys) const {
    return reinterpret_cast<const int32_t*>(static_cast<int64_t*>(buffer_) + keys);
  }

 private:
  void reserve(uint64_t bytes) {
    if (buffer_ && bytes <= buffer_bytes_) return;
    if (buffer_) munmap(std::exchange(buffer_, nullptr), buffer_bytes_);
    buffer_bytes_ = std::max(kSmallestBuffer, 2 * bytes);
    if (ftruncate(memory_, buffer_bytes_) != 0) fail_with_errno();
    void* address = mmap(nullptr, buffer_bytes_, PROT_READ | PROT_WRITE, MAP_SHARED, memory_, 0);
    if (address == MAP_FAILED) fail_with_errno();
    buffer_ = address;
  }

  void send(Request request, std::string tag) const {
    iovec parts[] = {{&request, sizeof request}, {tag.data(), tag.size()}};
    alignas(cmsghdr) char control[CMSG_SPACE(sizeof memory_)] = {};
    msghdr message{nullptr, 0, parts, 2, control, sizeof control, 0};
    cmsghdr* rights = CMSG_FIRSTHDR(&message);
    rights->cmsg_len = CMSG_LEN(sizeof memory_);
    rights->cmsg_level = SOL_SOCKET;
    rights->cmsg_type = SCM_RIGHTS;
    std::memcpy(CMSG_DATA(rights), &memory_, sizeof memory_);
    if (sendmsg(socket_, &message, MSG_NOSIGNAL) < 0) fail_with_errno();
  }

  void receive(void* out, uint64_t bytes, Clock::time_point deadline) const {
    for (auto* cursor = static_cast<char*>(out); bytes > 0;) {
      const auto left = std::chrono::ceil<std::chrono::milliseconds>(deadline - Clock::now());
      pollfd watched{socket_, POLLIN, 0};
      if (left.count() <= 0 || poll(&watched, 1, left.count()) == 0) {
        fail("no answer within store_timeout_ms");
      }
      const ssize_t got = recv(socket_, cursor, bytes, 0);
      if (got == 0) fail("it has stopped");
      if (got < 0 && errno != EINTR && errno != EAGAIN) fail_with_errno();
      cursor += std::max<ssize_t>(got, 0);
      bytes -= std::max<ssize_t>(got, 0);
    }
  }

  const pid_t process_ = getpid();
  int socket_ = -1, memory_ = -1;
  void* buffer_ = nullptr;
  uint64_t buffer_bytes_ = 0;
};

StoreClient::Answer::Answer(StoreClient& client, std::unique_ptr<Connection> connection)
    : client_(client), connection_(std::move(connection)) {}

StoreClient::Answer::Answer(Answer&&) = default;

StoreClient::Answer::~Answer() {
  if (!connection_) return;
  const std::lock_guard lock(client_.mutex_);
  client_.idle_.push_back(std::move(connection_));
}

StoreClient::StoreClient(const TableConfig& config)
    : config_(config), socket_(store_socket(config)) {}

StoreClient::~StoreClient() = default;

std::unique_ptr<StoreClient::Connection> StoreClient::take_idle() {
  const std::lock_guard lock(mutex_);
  while (!idle_.empty()) {
    std::unique_ptr<Connection> connection = std::move(idle_.back());
    idle_.pop_back();
    if (connection->is_usable()) return connection;
  }
  return nullptr;
}

StoreClient::Answer StoreClient::fetch(const std::vector<int64_t>& keys) {
  if (keys.empty()) return Answer(*this, nullptr);
  const uint32_t width = config_.format.width;
  std::unique_ptr<Connection> connection = take_idle();
  std::string problem;
  try {
    if (!connection) (connection = std::make_unique<Connection>())->open(socket_);
    problem = connection->ask(concat("hps_et.", config_.model, '.', config_.name), keys, width,
                              config_.store->timeout_ms);
  } catch (const Error& error) {
    throw StoreError(concat("table '", config_.name, "': `hotrow store ", config_.path,
                            "` is unavailable: ", error.what()));
  }
  const int32_t* numbers = connection->row_numbers(keys.size());
  const auto* values = reinterpret_cast<const float*>(numbers + keys.size());
  Answer answer(*this, std::move(connection));
  if (!problem.empty()) throw StoreError(concat("table '", config_.name, "': ", problem));
  answer.rows.resize(keys.size());
  for (uint64_t i = 0; i < keys.size(); ++i) {
    answer.rows[i] = numbers[i] < 0 ? nullptr : values + int64_t{numbers[i]} * width;
  }
  return answer;
}

}  // namespace hotrow
