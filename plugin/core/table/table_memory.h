// A table in host memory: one shared segment, laid out as TableShape describes. Nothing in it moves
// or holds a pointer, so every process can map and pin it, and the addresses that a CUDA graph has
// captured stay valid.
#pragma once

#include <climits>

#include "core/base/segment.h"
#include "core/table/direct.h"
#include "core/table/epochs.h"
#include "core/table/obstacle.h"
#include "core/table/table_shape.h"

namespace hotrow {

struct TableHeader {
  SharedEpochs epochs;
  TableShape shape;
  uint64_t id;  // A random number that identifies this copy of the table.
  uint64_t index_seed;
  uint64_t duplicate_keys;
  // These identify the files that were loaded. A tiered table has no digest.
  uint64_t digest;
  uint32_t sample_checksum;

  // The log that the table follows, and how far it has come.
  uint64_t source;
  char folder[PATH_MAX];
  uint64_t lineage;
  struct {
    uint64_t version;
    uint32_t crc;
  } last_record;
  // For each parity of the generation: the log's version, and how many entries that update changed.
  std::atomic<uint64_t> versions[2];
  uint32_t change_counts[2];
  std::atomic<bool> differs_from_files, is_applying;
  std::atomic<Obstacle> obstacle;
  std::atomic<int64_t> stalled_since;  // In ticks of the steady clock, or zero.
  // If the next version is staged, and waits for models to allow it: the release that it needs.
  std::atomic<uint64_t> awaited_release;

  // These are only for monitoring. The times are Unix times, at which versions were logged.
  std::atomic<uint64_t> logged_version, free_rows;
  std::atomic<double> version_time, next_version_time;

  // Only a tiered table uses these. They are written often, so they have their own cache line.
  alignas(64) std::atomic<bool> has_misses;
  std::atomic<uint32_t> clock;

  void follow(uint64_t new_source, const std::string& new_folder) {
    source = new_source;
    const size_t length = new_folder.copy(folder, sizeof folder - 1);
    folder[length] = '\0';
  }

  void set_obstacle(Obstacle next) {
    obstacle = next;
    if (!is_stall(next)) {
      stalled_since = 0;
    } else if (stalled_since == 0) {
      stalled_since = std::chrono::steady_clock::now().time_since_epoch().count();
    }
  }

  bool is_stalled() const { return stalled_since != 0; }

  double seconds_stalled() const {
    using Clock = std::chrono::steady_clock;
    const Clock::duration since(stalled_since);
    if (since.count() == 0) return 0;
    return std::chrono::duration<double>(Clock::now().time_since_epoch() - since).count();
  }
};
static_assert(sizeof(TableHeader) <= Segment::kAlignment);

// A key that a lookup did not find in the host tier, and how often. These are only hints for
// admission, so a stale or lost one changes no answer.
struct Miss {
  std::atomic<int64_t> key;
  std::atomic<uint32_t> count;
};

// The host index as readers use it. These methods are safe while the writer changes the index.
struct HostIndex : IndexView {
  const Change* changes;  // Indexed by a mark minus kFirstMark.
  uint64_t direct_rows;

  struct Found {
    const IndexEntry* entry;  // Null if the key is absent or at its home.
    uint32_t row;             // kNowhere for an absent key.
  };

  // Turns a location, which may be a mark, into the row that a reader of `epoch` must see.
  uint32_t resolve(uint32_t location, Epoch epoch) const {
    if (!is_mark(location)) return location;
    const Change& change = changes[location - kFirstMark];
    return epoch.choose(location, change.before, change.after);
  }

  Found locate(int64_t key, Epoch epoch) const {
    Found found = direct_rows > 0 ? Found{nullptr, kNowhere} : probe(key, 0);
    for (uint32_t round = 1; round <= epoch.depth && !found.entry; ++round) {
      found = probe(key, round);
    }
    return {found.entry, or_home(resolve(found.row, epoch), key, direct_rows)};
  }

  // This is branch-free, because the CPU cannot predict which of the four entries holds a key.
  Found probe(int64_t key, uint32_t round) const {
    uintptr_t found = 0;
    uint32_t row = kNowhere;
    for (const IndexEntry* bucket : {cell(key, 0, round), cell(key, kBucketEntries, round)}) {
      for (const IndexEntry* entry : {bucket, bucket + 1}) {
        // The writer stores an entry's key before its location, so load them in the opposite order.
        const uint32_t location = __atomic_load_n(&entry->location, __ATOMIC_ACQUIRE);
        const bool same_key = __atomic_load_n(&entry->key, __ATOMIC_RELAXED) == key;
        const uintptr_t mask = -uintptr_t(same_key & (location != kNowhere));
        found = (found & ~mask) | (reinterpret_cast<uintptr_t>(entry) & mask);
        row = (row & ~mask) | (location & mask);
      }
    }
    return {reinterpret_cast<const IndexEntry*>(found), row};
  }

  // Calls visit(entry, row) for every key that has an entry and a row.
  template <typename Visit>
  void for_each(Epoch epoch, Visit visit) const {
    for (const IndexEntry* entry = entries; entry < entries + size(); ++entry) {
      const uint32_t row = resolve(__atomic_load_n(&entry->location, __ATOMIC_ACQUIRE), epoch);
      if (is_row(row)) visit(*entry, row);
    }
  }
};

// A non-owning view of a table's segment.
class TableMemory {
 public:
  explicit TableMemory(const Segment& segment) : data_(segment.data()) {}

  TableHeader& header() const { return *at<TableHeader>(0); }
  const TableShape& shape() const { return header().shape; }
  HostIndex index() const {
    return {{at<IndexEntry>(Segment::kAlignment), shape().buckets(), shape().overflow_buckets(),
             header().index_seed},
            changes(),
            shape().direct_rows()};
  }
  Change* changes() const { return at<Change>(shape().changes_offset()); }
  Miss* misses() const { return at<Miss>(shape().misses_offset()); }
  // For each index entry of a tiered table, its use count (LFU) or the time of its last use (LRU).
  std::atomic<uint32_t>* uses() const { return at<std::atomic<uint32_t>>(shape().uses_offset()); }
  std::byte* rows() const { return data_ + shape().rows_offset(); }
  uint64_t version() const { return header().versions[header().epochs.generation % 2]; }
  // The caller must hold a Snapshot of this epoch.
  uint64_t version_at(Epoch epoch) const { return header().versions[epoch.parity]; }

 private:
  template <typename T>
  T* at(uint64_t offset) const {
    return reinterpret_cast<T*>(data_ + offset);
  }

  std::byte* data_;
};

}  // namespace hotrow
