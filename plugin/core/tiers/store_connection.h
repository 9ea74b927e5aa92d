// One connection to the store process. plugin/stores/server.py is the other end.
#pragma once

#include <sys/types.h>

#include <chrono>
#include <cstdint>
#include <string>
#include <vector>

namespace hotrow {

// Methods throw Error if the socket fails. A connection that has failed or timed out must not be
// used for another request, because the late reply would be taken for the new one's.
class StoreConnection {
 public:
  using Clock = std::chrono::steady_clock;

  // This is part of the socket's name, so builds that disagree about the protocol never meet.
  static constexpr int kProtocolVersion = 3;

  struct Reply {
    uint64_t lineage;   // Identifies the update log that the rows come from. Zero without a log.
    uint64_t version;   // All the rows belong to this version of the log.
    std::string error;  // Empty on success.
  };

  explicit StoreConnection(const std::string& socket_path);
  StoreConnection(const StoreConnection&) = delete;
  StoreConnection& operator=(const StoreConnection&) = delete;
  ~StoreConnection();

  void send_lookup(const std::string& tag, const std::vector<int64_t>& keys, uint32_t width,
                   uint64_t min_version);
  void send_health_check();
  // Returns whether the store has replied or closed the connection by `deadline`.
  bool wait_for_reply(Clock::time_point deadline) const;
  Reply receive(Clock::time_point deadline) const;

  // A forked child must not use its parent's connections.
  bool belongs_to_this_process() const;
  // After a lookup of `key_count` keys: each key's row number or -1, and the rows.
  const int32_t* row_numbers(uint64_t key_count) const;
  const float* rows(uint64_t key_count) const;

 private:
  StoreConnection() = default;
  void reserve(uint64_t bytes);
  void send(const void* header, size_t header_bytes, const std::string& tag) const;
  void receive_bytes(void* out, uint64_t bytes, Clock::time_point deadline) const;

  pid_t process_ = 0;
  int socket_ = -1, memory_ = -1;
  void* buffer_ = nullptr;
  uint64_t buffer_bytes_ = 0;
};

}  // namespace hotrow
