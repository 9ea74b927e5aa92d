// Reads a tiered table's rows from the store process, `hotrow store`.
#pragma once

#include <atomic>
#include <memory>
#include <mutex>
#include <vector>

#include "core/config/config.h"

namespace hotrow {

class StoreConnection;

// The path of the socket of this configuration's store, in a folder that only this user can enter.
// It depends on the stores' settings and on the tables' files, so each version has its own store.
HOTROW_API std::string store_socket(const TableConfig& config);

// Any number of threads may use a client at once.
class StoreClient {
 public:
  static constexpr uint64_t kLatestVersion = UINT64_MAX;

  // The rows lie in a connection's buffer, so the answer holds that connection while it lives.
  class Answer {
   public:
    Answer(StoreClient& client, std::unique_ptr<StoreConnection> connection);
    Answer(Answer&&);
    ~Answer();

    // For each key, its float32 row, or null if the table does not have the key.
    std::vector<const float*> rows;
    // The version of the update log that all the rows belong to.
    uint64_t version = 0;

   private:
    StoreClient& client_;
    std::unique_ptr<StoreConnection> connection_;
  };

  explicit StoreClient(const TableConfig& config);
  ~StoreClient();

  // Returns rows from version `min_version` of the update log or a later one. Throws StoreError
  // within store_timeout_ms unless every tier that it needs answers.
  Answer fetch(const std::vector<int64_t>& keys, uint64_t min_version = kLatestVersion);
  // Waits until the store has read its log up to `version`, and returns the version that it is at.
  uint64_t wait_for_version(uint64_t version);

 private:
  class CircuitBreaker;

  Answer request(const std::vector<int64_t>& keys, uint64_t min_version);
  std::unique_ptr<StoreConnection> take_connection();
  void check_lineage(uint64_t lineage, uint64_t known_before);

  const TableConfig& config_;
  const std::string socket_, tag_;
  const std::shared_ptr<CircuitBreaker> breaker_;
  std::atomic<bool> has_seen_latest_{false};
  std::atomic<uint64_t> lineage_{0};
  std::mutex mutex_;
  std::vector<std::unique_ptr<StoreConnection>> idle_;
};

}  // namespace hotrow
