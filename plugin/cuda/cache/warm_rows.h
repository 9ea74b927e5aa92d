// A partitioned table's warm rows: the most popular ones after those that every GPU caches. They
// are distributed round-robin over the partitions, and read peer to peer. They are immutable, so
// any cache of any related process reads them without synchronisation. An update only redirects the
// index entry away from its warm row.
#pragma once

#include <memory>
#include <vector>

#include "core/lookup/host_table.h"
#include "core/table/cache_plan.h"

namespace hotrow {

constexpr size_t kMaxPartitions = 32;

// Returns an empty string if `device` is one of `devices` and they can all read each other's
// memory.
std::string why_no_peers(const std::vector<int>& devices, int device);

// One cache's handle of the warm rows.
class WarmRows {
 public:
  // Attaches to the rows if they exist, and otherwise creates them. `device` must be current.
  WarmRows(const TableConfig& config, const HostTable& table, const CachePlan& plan, int device);

  // Whether this or a related process has already put these rows on the GPUs.
  static bool exist(const TableConfig& config, const HostTable& table, const CachePlan& plan);

  const std::vector<const std::byte*>& parts() const { return parts_; }
  uint64_t count() const;
  // The index entry of each row, and the table's generation at the time that they were copied.
  const uint64_t* entries() const;
  uint32_t generation() const;

 private:
  class Shared;

  std::shared_ptr<Shared> shared_;
  std::vector<std::shared_ptr<void>> imports_;
  std::vector<const std::byte*> parts_;
};

}  // namespace hotrow
