// A partitioned table's warm rows: the ones next in rank after those that every GPU caches, dealt
// among the places and read peer to peer. They never change, so any cache of any related process
// can read them with no protocol; an update just stops pointing at them.
#pragma once

#include <memory>
#include <vector>

#include "core/lookup/host_table.h"
#include "core/table/cache_plan.h"

namespace hotrow {

constexpr size_t kMaxPlaces = 32;

// Empty if `device` is one of `devices` and they can all read each other's memory.
std::string why_no_peers(const std::vector<int>& devices, int device);

// One cache's access to them.
class WarmRows {
 public:
  // Finds them, or else fills them. `device` is current.
  WarmRows(const TableConfig& config, const HostTable& table, const CachePlan& plan, int device);

  const std::vector<const std::byte*>& parts() const { return parts_; }
  uint64_t count() const;
  // For each row, the index entry that it was copied for, and the table's generation then.
  const uint64_t* entries() const;
  uint32_t generation() const;

 private:
  class Shared;

  std::shared_ptr<Shared> shared_;
  std::vector<std::shared_ptr<void>> imports_;
  std::vector<const std::byte*> parts_;
};

}  // namespace hotrow
