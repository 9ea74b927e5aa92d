#include "core/lookup/read_transaction.h"

#include <algorithm>

namespace hotrow {
namespace {

using namespace std::chrono_literals;

// A switch takes a moment, but a model that starts during a release may wait for its weights.
constexpr auto kLongestDelay = 30s;
constexpr std::chrono::nanoseconds kShortestNap = 20us, kLongestNap = 2ms;

thread_local ReadTransaction* current_transaction = nullptr;

}  // namespace

ReadTransaction::ReadTransaction(ReleaseFollower& model, bool uses_gpu, bool pins_tables)
    : model_(model),
      uses_gpu_(uses_gpu),
      pins_tables_(pins_tables),
      snapshots_(model.tables_.size()),
      versions_(model.tables_.size()),
      is_noted_(model.tables_.size()) {}

const DenseWeights& ReadTransaction::begin() try {
  current_transaction = nullptr;
  if (delayed_since_) note_setback();
  while (!try_to_begin()) {
    unpin_tables();  // The version that we wait for may need any of them to advance.
    let_go_of_weights();
    note_setback();
    const Clock::duration delay = Clock::now() - *delayed_since_;
    std::this_thread::sleep_for(std::clamp<Clock::duration>(delay / 8, kShortestNap, kLongestNap));
  }
  std::fill(is_noted_.begin(), is_noted_.end(), false);
  is_mixed_ = false;
  current_transaction = this;
  return served_->weights;
} catch (...) {
  abandon();
  throw;
}

bool ReadTransaction::try_to_begin() {
  // A snapshot lets its table advance once, and no more. So a batch that a GPU has to repeat is not
  // overtaken again and again by a stream of updates.
  if (!uses_gpu_ || delayed_since_) hold_tables();
  if (pins_tables_ && !try_to_pin_tables()) return false;
  std::string problem;
  {
    const std::lock_guard lock(model_.mutex_);
    if ((served_ = model_.served_)) ++model_.running_requests_;
    if (delayed_since_) problem = model_.problem_;
  }
  bool caches_are_current = true;
  for (size_t i = 0; i < versions_.size(); ++i) {
    const HostTable& table = *model_.tables_[i].host;
    if (table.is_tiered()) {
      versions_[i] = table.newest_version();
      // A lookup in a cache that lags could fail the check.
      if (pins_tables_) caches_are_current &= table.oldest_version_in_use() == table.version();
    } else if (uses_gpu_) {
      versions_[i] = table.oldest_version_in_use();
      caches_are_current &= versions_[i] == table.version();
    } else {
      versions_[i] = table.memory().version_at(snapshots_[i]->epoch());
    }
  }
  if (!caches_are_current) return false;
  if (served_ && model_.version_of(*served_, versions_)) return true;
  let_go_of_tables();
  if (!problem.empty()) throw StoreError(problem);
  return false;
}

std::optional<uint64_t> ReadTransaction::finish() try {
  current_transaction = nullptr;
  for (size_t i = 0; uses_gpu_ && i < versions_.size(); ++i) {
    const HostTable& table = *model_.tables_[i].host;
    is_mixed_ |= !table.is_tiered() && table.version() != versions_[i];
  }
  const auto version = is_mixed_ ? std::nullopt : model_.version_of(*served_, versions_);
  let_go_of_weights();
  unpin_tables();
  if (version || !uses_gpu_ || pins_tables_) let_go_of_tables();
  if (version) {
    delayed_since_.reset();
  } else if (!delayed_since_) {
    delayed_since_ = Clock::now();
  }
  return version;
} catch (...) {
  abandon();
  throw;
}

void ReadTransaction::note_setback() {
  if (!delayed_since_) delayed_since_ = Clock::now();
  if (Clock::now() - *delayed_since_ < kLongestDelay) return;
  throw StoreError(concat("the model's tables and weights have not been at one version for ",
                          kLongestDelay.count(), " s; try again"));
}

void ReadTransaction::hold_tables() {
  for (size_t i = 0; i < snapshots_.size(); ++i) {
    const ReleaseFollower::Member& table = model_.tables_[i];
    if (snapshots_[i] || table.host->is_tiered()) continue;
    snapshots_[i].reset(new Snapshot(table.epochs->snapshot()));
  }
}

void ReadTransaction::let_go_of_tables() {
  for (auto& snapshot : snapshots_) snapshot.reset();
}

bool ReadTransaction::try_to_pin_tables() {
  for (; pinned_ < model_.tables_.size(); ++pinned_) {
    if (!model_.tables_[pinned_].epochs->try_to_pin()) return false;
  }
  return true;
}

void ReadTransaction::unpin_tables() {
  while (pinned_ > 0) model_.tables_[--pinned_].epochs->unpin();
}

void ReadTransaction::let_go_of_weights() {
  if (served_) --model_.running_requests_;
  served_.reset();
}

void ReadTransaction::abandon() {
  if (current_transaction == this) current_transaction = nullptr;
  let_go_of_weights();
  unpin_tables();
  let_go_of_tables();
  delayed_since_.reset();
}

const Snapshot* ReadTransaction::snapshot_of(const HostTable& table) {
  const ReadTransaction* transaction = current_transaction;
  if (!transaction || transaction->uses_gpu_) return nullptr;
  for (size_t i = 0; i < transaction->snapshots_.size(); ++i) {
    if (transaction->model_.tables_[i].host.get() == &table)
      return transaction->snapshots_[i].get();
  }
  return nullptr;
}

void ReadTransaction::note_version(const HostTable& tiered_table, uint64_t version) {
  ReadTransaction* transaction = current_transaction;
  for (size_t i = 0; transaction && i < transaction->versions_.size(); ++i) {
    if (transaction->model_.tables_[i].host.get() != &tiered_table) continue;
    transaction->is_mixed_ |= transaction->is_noted_[i] && transaction->versions_[i] != version;
    transaction->is_noted_[i] = true;
    transaction->versions_[i] = version;
  }
}

}  // namespace hotrow
