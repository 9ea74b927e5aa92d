#include "core/updates/table_writer.h"

#include <cstring>
#include <functional>
#include <thread>

namespace hotrow {
namespace {

using namespace std::chrono_literals;

constexpr auto kReaderPause = 200us;
constexpr int kPausesPerLivenessCheck = 100;

void set_location(IndexEntry& entry, uint32_t location) {
  __atomic_store_n(&entry.location, location, __ATOMIC_RELEASE);
}

// Calls visit(change, entry) for each change and the index entry that it refers to.
template <typename Visit>
void for_entries(const IndexView& index, const std::vector<Change>& changes, Visit visit) {
  for (uint64_t i = 0; i < changes.size(); ++i) {
    if (i + kPrefetchDistance < changes.size()) {
      __builtin_prefetch(index.entries + changes[i + kPrefetchDistance].entry);
    }
    visit(changes[i], index.entries[changes[i].entry]);
  }
}

}  // namespace

TableWriter::TableWriter(const TableConfig& config, TableMemory memory, Epochs& epochs,
                         const std::atomic<bool>& stopping)
    : config_(config),
      memory_(memory),
      index_(memory.index()),
      epochs_(epochs),
      stopping_(stopping) {
  if (memory_.header().differs_from_files) {
    recover();
  } else {
    const TableShape& shape = memory_.shape();
    for (uint64_t end = shape.row_room(); end > shape.rows; --end) free_rows_.push_back(end - 1);
  }
}

// Completes an update that the previous writer had made visible, undoes one that it had not, and
// rebuilds the list of free rows.
void TableWriter::recover() {
  wait_while(&Epochs::has_old_readers);
  const Epoch epoch = epochs_.snapshot().epoch();
  std::vector<bool> used(memory_.shape().row_room());
  std::fill_n(used.begin(), index_.direct_rows, true);
  for (IndexEntry* entry = index_.entries; entry < index_.entries + index_.size(); ++entry) {
    const uint32_t row = index_.resolve(entry->location, epoch);
    if (row != entry->location) set_location(*entry, row);
    if (entry->frequency != 0) entry->frequency = 0;
    if (is_row(row)) used[row] = true;
    if (row != kNowhere && index_.direct_rows > 0) ++entries_by_round_[round_of(*entry)];
  }
  for (uint64_t end = used.size(); end > 0; --end) {
    if (!used[end - 1]) free_rows_.push_back(end - 1);
  }
  // Readers may have loaded the old marks, so wait for them before the changes are overwritten.
  publish({}, epoch.depth, memory_.version());
}

uint64_t TableWriter::room() const { return std::min(spare_rows(), memory_.shape().max_changes()); }

bool TableWriter::apply(const Delta& delta, uint64_t version,
                        const std::function<void()>& when_staged) {
  Plan plan;
  plan.depth = memory_.header().epochs.depth;
  try {
    if (!claim(delta, plan)) {
      release(plan);
      return false;
    }
    std::byte* const rows = memory_.rows();
    const RowFormat format = config_.format;
    const auto write_row = [&](uint64_t i, const float* values) {
      if (!encode_row(format, values, rows + uint64_t{plan.rows[i]} * format.bytes())) {
        fail_to_encode(format, concat("key ", delta.keys[i]));
      }
    };
    if (delta.read_rows) delta.read_rows(write_row);
  } catch (...) {
    release(plan);
    throw;
  }
  release(plan);
  free_rows_.resize(free_rows_.size() - plan.rows_taken);
  publish(plan.changes, plan.depth, version, when_staged);
  if (index_.direct_rows > 0) move_rows_home(plan.changes, version);
  return true;
}

bool TableWriter::claim(const Delta& delta, Plan& plan) {
  const auto key_at = [&](const std::vector<int64_t>& keys, uint64_t i) {
    if (i + kPrefetchDistance < keys.size()) {
      index_.prefetch(index_key(keys[i + kPrefetchDistance], config_.keys_are_32_bit));
    }
    return index_key(keys[i], config_.keys_are_32_bit);
  };
  for (uint64_t i = 0; i < delta.deleted.size(); ++i) {
    const int64_t key = key_at(delta.deleted, i);
    Change* change = claim_entry(key, has_home(key), plan);
    if (!has_home(key)) continue;
    if (!change) return false;
    change->after = kDeleted;
  }
  for (uint64_t i = 0; i < delta.keys.size(); ++i) {
    Change* change = claim_entry(key_at(delta.keys, i), true, plan);
    if (!change) return false;
    if (!is_row(change->after)) {
      if (plan.rows_taken == free_rows_.size()) return false;
      ++plan.rows_taken;
      change->after = free_rows_[free_rows_.size() - plan.rows_taken];
    }
    plan.rows.push_back(change->after);
  }
  return plan.changes.size() <= memory_.shape().max_changes();
}

// Finds or creates the change for `key`. While an entry is reserved, its scratch field holds one
// more than the number of its change. Returns null if the key is absent and cannot be added.
Change* TableWriter::claim_entry(int64_t key, bool may_add, Plan& plan) {
  const auto is_taken = [](const IndexEntry& e) {
    return e.location != kNowhere || e.frequency != 0;
  };
  const auto first_cell = [&](uint32_t rounds, auto accepts) -> std::pair<IndexEntry*, uint32_t> {
    for (uint32_t round = index_.direct_rows > 0; round < rounds; ++round) {
      for (const uint32_t which : {0, 2, 1, 3}) {
        IndexEntry* cell = index_.cell(key, which, round);
        if (accepts(*cell)) return {cell, round};
      }
    }
    return {nullptr, 0};
  };
  auto [entry, round] =
      first_cell(plan.depth + 1, [&](const IndexEntry& e) { return e.key == key && is_taken(e); });
  if (!entry && may_add) {
    std::tie(entry, round) = first_cell(kMaxRounds, std::not_fn(is_taken));
    if (entry) __atomic_store_n(&entry->key, key, __ATOMIC_RELAXED);
    plan.depth = std::max(plan.depth, round);
  }
  if (!entry) return nullptr;
  if (entry->frequency == 0) {
    plan.changes.push_back({uint64_t(entry - index_.entries), entry->location, kNowhere});
    entry->frequency = plan.changes.size();
  }
  return &plan.changes[entry->frequency - 1];
}

uint32_t TableWriter::round_of(const IndexEntry& entry) const {
  for (uint32_t cell = kCellsPerKey; cell < kMaxRounds * kCellsPerKey; ++cell) {
    const uint32_t round = cell / kCellsPerKey;
    if (index_.cell(entry.key, cell % kCellsPerKey, round) == &entry) return round;
  }
  return 0;
}

void TableWriter::move_rows_home(const std::vector<Change>& applied, uint64_t version) {
  const uint64_t row_bytes = memory_.shape().row_bytes;
  std::vector<Change> removals;
  for_entries(index_, applied, [&](const Change& change, IndexEntry& entry) {
    const bool moves = has_home(entry.key) && is_row(change.after);
    const bool keeps_entry = !moves && change.after != kNowhere;
    if (const int added = keeps_entry - (change.before != kNowhere))
      entries_by_round_[round_of(entry)] += added;
    if (!moves) return;
    std::memcpy(memory_.rows() + entry.key * row_bytes, memory_.rows() + change.after * row_bytes,
                row_bytes);
    removals.push_back({change.entry, change.after, kNowhere});
  });
  uint32_t depth = kMaxRounds - 1;
  while (depth > 0 && entries_by_round_[depth] == 0) --depth;
  publish(removals, depth, version);
}

void TableWriter::release(const Plan& plan) {
  for_entries(index_, plan.changes, [](const Change&, IndexEntry& entry) { entry.frequency = 0; });
}

void TableWriter::publish(const std::vector<Change>& changes, uint32_t depth, uint64_t version,
                          const std::function<void()>& when_staged) {
  TableHeader& header = memory_.header();
  const Epoch next{(epochs_.generation() + 1) % 2, depth};
  Change* const shared = memory_.changes();
  for_entries(index_, changes, [&](const Change& change, IndexEntry& entry) {
    const uint32_t mark = next.mark(&change - changes.data());
    shared[mark - kFirstMark] = change;
    set_location(entry, mark);
  });
  if (when_staged) when_staged();
  if (version != memory_.version()) {
    epochs_.raise_fence();
    wait_while(&Epochs::has_pins);
  }
  header.change_counts[next.parity] = changes.size();
  header.versions[next.parity] = version;
  epochs_.advance(depth);
  wait_while(&Epochs::has_old_readers);
  for_entries(index_, changes, [&](const Change& change, IndexEntry& entry) {
    set_location(entry, change.after);
    if (is_row(change.before)) free_rows_.push_back(change.before);
  });
}

void TableWriter::wait_while(bool (Epochs::*is_in_use)() const) const {
  for (int pauses = 1; (epochs_.*is_in_use)(); ++pauses) {
    if (stopping_) throw Stopped();
    if (pauses % kPausesPerLivenessCheck == 0) epochs_.free_dead_slots();
    std::this_thread::sleep_for(kReaderPause);
  }
}

}  // namespace hotrow
