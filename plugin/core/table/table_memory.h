// A table in host memory: one shared segment, laid out as TableShape says. Nothing in it moves or
// refers to an address, so every process can map and pin it, and pointers that a CUDA graph
// captured stay valid.
#pragma once

#include <climits>

#include "core/base/segment.h"
#include "core/table/epochs.h"
#include "core/table/table_shape.h"

namespace hotrow {

struct TableHeader {
  SharedEpochs epochs;
  TableShape shape;
  uint64_t id;  // Random.
  uint64_t index_seed;
  uint64_t duplicate_keys;
  uint32_t fingerprint;  // Of the files.

  // Whose log the table follows.
  uint64_t source;
  char folder[PATH_MAX];
  uint64_t lineage;
  std::atomic<uint64_t> versions[2];  // Of the log, by the parity of the generation.
  uint32_t change_counts[2];          // Likewise, of the update that led to it.
  std::atomic<bool> differs_from_files;
  std::atomic<bool> is_stalled;  // It cannot follow its log, so a new load must not share it.

  // Of a tier.
  std::atomic<bool> has_misses;
  std::atomic<uint32_t> clock;

  void follow(uint64_t new_source, const std::string& new_folder) {
    source = new_source;
    folder[new_folder.copy(folder, sizeof folder - 1)] = '\0';
  }
};
static_assert(sizeof(TableHeader) <= Segment::kAlignment);

// A key that a tier lacked. These are hints: a stale or lost one changes no answer.
struct Miss {
  std::atomic<int64_t> key;
  std::atomic<uint32_t> sightings;
};

// The host index as a reader uses it, beside a writer.
struct HostIndex : IndexView {
  const Change* changes;  // By mark, less kFirstMark.

  struct Found {
    const IndexEntry* entry;
    uint32_t row;  // kNowhere for an absent key.
  };

  uint32_t resolve(uint32_t location, Epoch epoch) const {
    if (!is_mark(location)) return location;
    const Change& change = changes[location - kFirstMark];
    return epoch.choose(location, change.before, change.after);
  }

  Found locate(int64_t key, Epoch epoch) const {
    Found found = probe(key, 0);
    for (uint32_t round = 1; round <= epoch.depth && !found.entry; ++round)
      found = probe(key, round);
    return {found.entry, resolve(found.row, epoch)};
  }

  // With masks, because which of the places holds a key cannot be predicted.
  Found probe(int64_t key, uint32_t round) const {
    uintptr_t found = 0;
    uint32_t row = kNowhere;
    for (const IndexEntry* bucket : {place(key, 0, round), place(key, kBucketEntries, round)}) {
      for (const IndexEntry* entry : {bucket, bucket + 1}) {
        // The writer stores an entry's key before its location, so we load them the other way.
        const uint32_t location = __atomic_load_n(&entry->location, __ATOMIC_ACQUIRE);
        const bool same_key = __atomic_load_n(&entry->key, __ATOMIC_RELAXED) == key;
        const uintptr_t mask = -uintptr_t(same_key & (location != kNowhere));
        found = (found & ~mask) | (reinterpret_cast<uintptr_t>(entry) & mask);
        row = (row & ~mask) | (location & mask);
      }
    }
    return {reinterpret_cast<const IndexEntry*>(found), row};
  }

  // Calls visit(entry, row) for every key.
  template <typename Visit>
  void for_each(Epoch epoch, Visit visit) const {
    for (const IndexEntry* entry = entries; entry < entries + size(); ++entry) {
      const uint32_t row = resolve(__atomic_load_n(&entry->location, __ATOMIC_ACQUIRE), epoch);
      if (row != kNowhere) visit(*entry, row);
    }
  }
};

// A view of a segment, which must outlive it.
class TableMemory {
 public:
  explicit TableMemory(const Segment& segment) : data_(segment.data()) {}

  TableHeader& header() const { return *at<TableHeader>(0); }
  const TableShape& shape() const { return header().shape; }
  HostIndex index() const {
    return {{at<IndexEntry>(Segment::kAlignment), shape().buckets(), shape().annex_buckets(),
             header().index_seed},
            changes()};
  }
  Change* changes() const { return at<Change>(shape().changes_offset()); }
  Miss* misses() const { return at<Miss>(shape().misses_offset()); }
  // For each entry of a tier, how often or how lately it was used.
  std::atomic<uint32_t>* uses() const { return at<std::atomic<uint32_t>>(shape().uses_offset()); }
  std::byte* rows() const { return data_ + shape().rows_offset(); }
  uint64_t version() const { return header().versions[header().epochs.generation % 2]; }

 private:
  template <typename T>
  T* at(uint64_t offset) const {
    return reinterpret_cast<T*>(data_ + offset);
  }

  std::byte* data_;
};

}  // namespace hotrow
