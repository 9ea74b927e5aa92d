// Keeps a batch to one version of a model, across all of its tables and its dense weights.
//
// Invariant: if `finish` returns a version, then each lookup that this thread made since `begin`
// saw that version, and so do the weights that `begin` returned.
//
// Why it holds: `begin` waits until the tables are at versions that go with the served release.
// On the CPU it holds a Snapshot of each, so they stay there. A GPU's cache cannot be held, so
// there the scheme is optimistic, like a seqlock: a cache is never ahead of its host table, so if
// the table is still at the same version afterwards, every kernel saw it. A tiered table's store
// cannot be held either, and each lookup reports the version that it got. If a check fails, the
// caller runs the batch again.
//
// A batch that cannot be run again is pessimistic: it pins the tables, so their writers wait for
// it, and it begins once the caches have caught up. Only a tiered table can then fail its check.
#pragma once

#include "core/lookup/release_follower.h"

namespace hotrow {

// One thread uses it at a time, and the one that calls `begin` makes the lookups. If another calls
// `finish`, the transaction must last until the first has begun its next one, or has ended.
class HOTROW_API ReadTransaction {
 public:
  ReadTransaction(ReleaseFollower& model, bool uses_gpu, bool pins_tables = false);
  ~ReadTransaction() { abandon(); }

  // Throws a StoreError if the model does not arrive at a whole version.
  const DenseWeights& begin();
  // Returns the model's version, or nothing if the caller must discard its work and begin again.
  std::optional<uint64_t> finish();

  // Calls work(weights) until it has seen one version, which it returns. A failure counts only
  // then too, since a mix of versions could be its cause.
  template <typename Work>
  uint64_t run(Work work) {
    while (true) {
      const DenseWeights& weights = begin();
      try {
        work(weights);
      } catch (...) {
        if (finish()) throw;
        continue;
      }
      if (const std::optional<uint64_t> version = finish()) return *version;
    }
  }

  // Lookups call these, which concern the calling thread's transaction, if it has one.
  static const Snapshot* snapshot_of(const HostTable& table);
  static void note_version(const HostTable& tiered_table, uint64_t version);

 private:
  using Clock = std::chrono::steady_clock;

  bool try_to_begin();
  void hold_tables();
  void let_go_of_tables();
  bool try_to_pin_tables();
  void unpin_tables();
  void let_go_of_weights();
  void abandon();
  void note_setback();

  ReleaseFollower& model_;
  const bool uses_gpu_, pins_tables_;
  size_t pinned_ = 0;  // This many of the model's first tables are pinned.
  std::shared_ptr<const ReleaseFollower::Served> served_;
  // These have an element for each table.
  std::vector<std::unique_ptr<Snapshot>> snapshots_;
  std::vector<uint64_t> versions_;
  std::vector<bool> is_noted_;
  bool is_mixed_ = false;
  // It is set from the first wait or failed check, until the batch succeeds.
  std::optional<Clock::time_point> delayed_since_;
};

}  // namespace hotrow
