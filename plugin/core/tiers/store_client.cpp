#include "core/tiers/store_client.h"

#include <sys/stat.h>
#include <unistd.h>

#include <filesystem>
#include <utility>

#include "core/base/checksum.h"
#include "core/base/file.h"
#include "core/base/shared_pool.h"
#include "core/config/narrow_file.h"
#include "core/tiers/store_connection.h"

namespace hotrow {
namespace {

using Clock = StoreConnection::Clock;

// How long a request waits for a store that has timed out, in case it has just recovered.
constexpr std::chrono::milliseconds kRecoveryWait{25};

}  // namespace

std::string store_socket(const TableConfig& config) {
  const std::string folder = concat("/tmp/hotrow-", geteuid());
  mkdir(folder.c_str(), 0700);
  struct stat status;
  if (lstat(folder.c_str(), &status) != 0 || !S_ISDIR(status.st_mode) ||
      status.st_uid != geteuid() || (status.st_mode & 077) != 0) {
    fail(folder, " must be a folder that only this user can enter, for the store's socket");
  }
  std::string identity = config.store->description;
  std::error_code ignored;
  for (const std::string& table : config.store->folders) {
    identity += concat(std::filesystem::weakly_canonical(table, ignored),
                       identity_of(table + "/key"), identity_of(rows_path(table)));
  }
  return concat(folder, "/store", StoreConnection::kProtocolVersion, '-', std::hex,
                hash_text(identity));
}

// Keeps requests from each waiting out the timeout, one after another, behind a store that hangs.
// After a timeout it sends the store a health check. Requests then fail quickly until the store
// answers that check, or dies and so closes the connection. All tables of a store share one
// breaker.
class StoreClient::CircuitBreaker {
 public:
  static std::shared_ptr<CircuitBreaker> of(const std::string& socket_path) {
    static auto& pool = *new SharedPool<CircuitBreaker>;
    return pool.get(socket_path, [] { return std::make_shared<CircuitBreaker>(); });
  }

  void trip(const std::string& socket_path) {
    const auto probe = std::make_shared<StoreConnection>(socket_path);
    probe->send_health_check();
    std::atomic_store(&probe_, probe);
  }

  bool allows_request(Clock::time_point deadline) {
    std::shared_ptr<StoreConnection> probe = std::atomic_load(&probe_);
    if (!probe) return true;
    if (!probe->wait_for_reply(std::min(deadline, Clock::now() + kRecoveryWait))) return false;
    std::atomic_compare_exchange_strong(&probe_, &probe, {});
    return true;
  }

 private:
  std::shared_ptr<StoreConnection> probe_;
};

StoreClient::Answer::Answer(StoreClient& client, std::unique_ptr<StoreConnection> connection)
    : client_(client), connection_(std::move(connection)) {}

StoreClient::Answer::Answer(Answer&&) = default;

StoreClient::Answer::~Answer() {
  if (!connection_) return;
  const std::lock_guard lock(client_.mutex_);
  client_.idle_.push_back(std::move(connection_));
}

StoreClient::StoreClient(const TableConfig& config)
    : config_(config),
      socket_(store_socket(config)),
      tag_(concat("hps_et.", config.model, '.', config.name)),
      breaker_(CircuitBreaker::of(socket_)) {}

StoreClient::~StoreClient() = default;

StoreClient::Answer StoreClient::fetch(const std::vector<int64_t>& keys, uint64_t min_version) {
  if (keys.empty()) return Answer(*this, nullptr);
  return request(keys, min_version);
}

uint64_t StoreClient::wait_for_version(uint64_t version) { return request({}, version).version; }

StoreClient::Answer StoreClient::request(const std::vector<int64_t>& keys, uint64_t min_version) {
  // A table that has just been opened is still at version 0, but must serve all that was logged.
  if (!has_seen_latest_) min_version = kLatestVersion;
  const uint32_t width = config_.format.width;
  const uint64_t known_lineage = lineage_;
  const auto deadline = Clock::now() + std::chrono::milliseconds(config_.store->timeout_ms);
  std::unique_ptr<StoreConnection> connection;
  StoreConnection::Reply reply;
  try {
    if (!breaker_->allows_request(deadline)) {
      fail("an earlier request got no answer within store_timeout_ms, and it is still silent");
    }
    connection = take_connection();
    connection->send_lookup(tag_, keys, width, min_version);
    if (!connection->wait_for_reply(deadline)) {
      breaker_->trip(socket_);
      fail("no answer within store_timeout_ms");
    }
    reply = connection->receive(deadline);
  } catch (const Error& error) {
    throw StoreError(concat("table '", config_.name, "': `hotrow store ", config_.path,
                            "` is unavailable: ", error.what()));
  }
  const int32_t* numbers = connection->row_numbers(keys.size());
  const float* values = connection->rows(keys.size());
  Answer answer(*this, std::move(connection));
  if (!reply.error.empty()) throw StoreError(concat("table '", config_.name, "': ", reply.error));
  check_lineage(reply.lineage, known_lineage);
  has_seen_latest_ = true;
  answer.version = reply.version;
  answer.rows.resize(keys.size());
  for (uint64_t i = 0; i < keys.size(); ++i) {
    answer.rows[i] = numbers[i] < 0 ? nullptr : values + int64_t{numbers[i]} * width;
  }
  return answer;
}

std::unique_ptr<StoreConnection> StoreClient::take_connection() {
  const std::lock_guard lock(mutex_);
  while (!idle_.empty()) {
    std::unique_ptr<StoreConnection> connection = std::move(idle_.back());
    idle_.pop_back();
    // An idle connection has nothing to read, unless the store has closed it.
    const bool is_open = !connection->wait_for_reply(Clock::now());
    if (is_open && connection->belongs_to_this_process()) return connection;
  }
  return std::make_unique<StoreConnection>(socket_);
}

// Host memory caches rows of one log. They must never be mixed with rows of a log that replaced it.
void StoreClient::check_lineage(uint64_t lineage, uint64_t known_before) {
  if (known_before == 0) {
    lineage_.compare_exchange_strong(known_before, lineage);
  } else if (lineage != known_before) {
    throw StoreError(concat("table '", config_.name, "': the update log in ", config_.folder,
                            " has been replaced; reload the model"));
  }
}

}  // namespace hotrow
