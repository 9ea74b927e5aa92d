// Reads rows from `hotrow store` over its Unix socket. plugin/stores/server.py is the other end.
#pragma once

#include <memory>
#include <mutex>
#include <vector>

#include "core/config/config.h"

namespace hotrow {

// Where the configuration's store listens: in a folder that only this user can enter.
HOTROW_API std::string store_socket(const TableConfig& config);

class StoreClient {
  class Connection;

 public:
  // Holds the rows, and the connection that they came by.
  class Answer {
   public:
    Answer(StoreClient& client, std::unique_ptr<Connection> connection);
    Answer(Answer&&);
    ~Answer();

    // For each key, its float32 row, or null if no store has it.
    std::vector<const float*> rows;

   private:
    StoreClient& client_;
    std::unique_ptr<Connection> connection_;
  };

  explicit StoreClient(const TableConfig& config);
  ~StoreClient();

  // Fails, within store_timeout_ms, unless every tier that it needed has answered. Threads may call
  // it at once.
  Answer fetch(const std::vector<int64_t>& keys);

 private:
  std::unique_ptr<Connection> take_idle();

  const TableConfig& config_;
  const std::string socket_;
  std::mutex mutex_;
  std::vector<std::unique_ptr<Connection>> idle_;
};

}  // namespace hotrow
