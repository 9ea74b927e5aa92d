// Moves one loaded model from release to release. read_transaction.h says how a request keeps to
// one.
//
// A release is prepared while the one before it is served. Each table's follower copies the new
// rows to spare ones, and stops just short of making them visible. This class loads the new weights
// beside the old. When everything is ready, it allows the release, and the tables and the weights
// switch within a fraction of a millisecond. Nothing but that brevity depends on this class:
// requests check for themselves what they have read.
#pragma once

#include <condition_variable>
#include <functional>
#include <mutex>
#include <optional>
#include <thread>

#include "core/lookup/host_table.h"
#include "core/updates/follower_status.h"
#include "core/updates/release_list.h"

namespace hotrow {

// One set of dense weights, in whatever form the model's runtime needs.
struct DenseWeights {
  std::string id;
  std::shared_ptr<const void> loaded;
};

struct WeightsSource {
  DenseWeights first;
  // Returns null if the weights are not there yet, and fails if they never will be. Without it, the
  // model needs a reload for new weights.
  std::function<std::shared_ptr<const void>(const std::string& id)> load;
  // For weights that must stay at one address: puts those that were loaded last in the place of the
  // old ones. No request runs meanwhile.
  std::function<void()> overwrite;
  // Whether something reloads the model when it cannot load new weights.
  bool is_reloaded = false;
  // Whether the first weights are on trial, and stay whatever is released.
  bool is_draft = false;
};

struct ModelProgress {
  uint64_t version;
  double time, lag_seconds;  // As in TableProgress.
};

// The progress of the model that uses this table here. A bare table counts as a model.
HOTROW_API ModelProgress model_progress(const HostTable& table);

class HOTROW_API ReleaseFollower {
 public:
  // `tables` are all those of the model. It fails if their logs lack the latest release.
  ReleaseFollower(const std::string& config_path, std::vector<std::shared_ptr<HostTable>> tables,
                  WeightsSource weights);
  ~ReleaseFollower();

 private:
  friend class ReadTransaction;
  friend ModelProgress model_progress(const HostTable& table);

  struct Member {
    std::shared_ptr<HostTable> host;
    std::string name;
    // A reader slot of our own, in which we also tell the table's follower how far it may go.
    std::unique_ptr<Epochs> epochs;
  };

  struct Served {
    Release release;
    DenseWeights weights;
    // For each table: its version in the release, and a later one that is known to come before the
    // next release.
    std::vector<uint64_t> first_versions;
    mutable std::vector<std::atomic<uint64_t>> checked_versions;
  };

  // A forked child must leave these alone: the locks are its parent's, and the thread is not there.
  struct OwnedByProcess {
    StatusLock status, weights_refusal;
    std::condition_variable wake{};
    std::thread thread{};
  };

  // Returns the model's version if the tables are at `versions`, or nothing if those do not go
  // with the release.
  std::optional<uint64_t> version_of(const Served& served, const std::vector<uint64_t>& versions);
  std::shared_ptr<const ReleaseList> read_list();
  void check_logs_hold(const Release& release) const;
  std::optional<ModelProgress> progress();

  void run();
  // Returns whether a release is under way.
  bool step();
  bool can_stop_at(const ReleaseList& list, size_t position) const;
  bool tables_are_ready_for(const Release& release) const;
  bool load_weights_of(const Release& release);
  void switch_to(const Release& release);
  void allow(uint64_t release, bool needs_reload);
  void report(const std::string& problem);

  const std::string bundle_;
  std::vector<Member> tables_;
  WeightsSource source_;
  // A model that borrows another bundle's tables follows their rows, and keeps its own weights.
  const bool follows_weights_;
  const pid_t process_;

  std::mutex file_mutex_;
  ReleaseFile file_;
  std::shared_ptr<const ReleaseList> list_;
  std::atomic<bool> bundle_is_replaced_{false};

  // Only the thread uses these.
  uint64_t allowed_;
  DenseWeights current_, next_, retired_;

  std::mutex mutex_;
  std::shared_ptr<const Served> served_;  // Null at the start, and while weights are overwritten.
  std::string problem_;                   // Why the model needs a reload, if it does.
  std::atomic<int> running_requests_{0};
  bool stopping_ = false;
  std::unique_ptr<OwnedByProcess> own_;
};

}  // namespace hotrow
