#include "core/lookup/release_follower.h"

#include <unistd.h>

#include <algorithm>
#include <filesystem>
#include <utility>

#include "core/base/json_field.h"
#include "core/base/log.h"
#include "core/updates/update_log.h"

namespace hotrow {
namespace {

using namespace std::chrono_literals;

constexpr std::chrono::microseconds kPauseInRelease = 2ms, kPauseBetweenReleases = 20ms,
                                    kDrainPause = 20us;

struct FollowerRegistry {
  std::mutex mutex;
  std::vector<ReleaseFollower*> all;
};

FollowerRegistry& follower_registry() {
  static auto& instance = *new FollowerRegistry;
  return instance;
}

// A server reads a bundle through a folder of links.
std::string bundle_of_config(const std::string& config_path) {
  std::error_code ignored;
  const auto manifest = std::filesystem::path(config_path).parent_path() / "manifest.json";
  return std::filesystem::weakly_canonical(manifest, ignored).parent_path();
}

// Returns nothing unless one bundle holds all the tables.
std::string bundle_of_tables(const std::vector<std::shared_ptr<HostTable>>& tables) {
  std::string bundle;
  for (const auto& table : tables) {
    const std::string own = TablePlace(table->folder()).bundle;
    if (own.empty() || (!bundle.empty() && own != bundle)) return "";
    bundle = own;
  }
  return bundle;
}

std::string id_of_bundle(const std::string& bundle) {
  const std::string path = bundle + "/manifest.json";
  if (bundle.empty() || identity_of(path).empty()) return "";
  return Field(read_json(path), path + ":").required("id").text();
}

std::optional<size_t> position_in(const ReleaseList& list, const Release& release) {
  for (size_t i = 0; i < list.releases.size(); ++i) {
    const Release& each = list.releases[i];
    if (each.version == release.version && each.time == release.time) return i;
  }
  return std::nullopt;
}

uint64_t last_version_under(const ReleaseList& list, size_t position, const std::string& table) {
  if (position + 1 == list.releases.size()) return UINT64_MAX;
  return list.releases[position + 1].table(table).previous_version();
}

}  // namespace

ReleaseFollower::ReleaseFollower(const std::string& config_path,
                                 std::vector<std::shared_ptr<HostTable>> tables,
                                 WeightsSource weights)
    : bundle_(bundle_of_tables(tables)),
      source_(std::move(weights)),
      follows_weights_(!source_.is_draft && bundle_ == bundle_of_config(config_path)),
      process_(getpid()),
      file_(bundle_),
      list_(std::make_shared<ReleaseList>(ReleaseList{id_of_bundle(bundle_), {Release{}}})),
      current_(std::move(source_.first)),
      own_(new OwnedByProcess{StatusLock(bundle_), StatusLock(bundle_)}) {
  for (auto& host : tables) {
    tables_.push_back({host, TablePlace(host->folder()).name, host->new_registration()});
  }
  own_->status.post({0, kMaxChanges, Obstacle::kNone});
  const bool takes_weights = follows_weights_ && (source_.load || source_.is_reloaded);
  if (!takes_weights && !source_.is_draft) own_->weights_refusal.post_refusal();
  const auto list = read_list();
  if (bundle_is_replaced_) fail(bundle_, "/releases: they belong to another bundle; delete them");
  check_logs_hold(list->releases.back());
  allow(list->releases.back().version, false);
  step();
  if (!problem_.empty()) fail(problem_);
  own_->thread = std::thread([this] { run(); });
  const std::lock_guard lock(follower_registry().mutex);
  follower_registry().all.push_back(this);
}

ReleaseFollower::~ReleaseFollower() {
  {
    auto& [mutex, all] = follower_registry();
    const std::lock_guard lock(mutex);
    all.erase(std::find(all.begin(), all.end(), this));
  }
  if (getpid() != process_) {
    static_cast<void>(own_.release());
    return;
  }
  {
    const std::lock_guard lock(mutex_);
    stopping_ = true;
  }
  own_->wake.notify_all();
  own_->thread.join();
}

void ReleaseFollower::check_logs_hold(const Release& release) const {
  for (const Member& table : tables_) {
    const ReleasedTable& wanted = release.table(table.name);
    if (wanted.version == 0) continue;
    const auto log = UpdateLog::open(table.host->folder(), table.host->format().width);
    const std::vector<LogRecord> records = log ? log->read_new() : std::vector<LogRecord>();
    if (records.empty() || records.back().version < wanted.version ||
        log->lineage() != wanted.lineage) {
      fail(table.host->folder(), ": its update log lacks the rows of version ", release.version,
           " of the bundle. Restore the log, or delete ", bundle_,
           "/releases to serve the bundle's first weights with each log as it is");
    }
  }
}

// A bundle may be deleted or replaced under a running model, which then keeps the list it has.
std::shared_ptr<const ReleaseList> ReleaseFollower::read_list() {
  const std::lock_guard lock(file_mutex_);
  const auto list = file_.read();
  bundle_is_replaced_ = list && list->bundle_id != list_->bundle_id;
  if (list && !bundle_is_replaced_) list_ = list;
  return list_;
}

std::optional<uint64_t> ReleaseFollower::version_of(const Served& served,
                                                    const std::vector<uint64_t>& versions) {
  uint64_t version = served.release.version;
  for (size_t i = 0; i < tables_.size(); ++i) {
    if (versions[i] < served.first_versions[i]) return std::nullopt;
    version += versions[i] - served.first_versions[i];
    if (versions[i] <= served.checked_versions[i]) continue;
    // A release is listed before any table can have its rows, so this list is recent enough.
    const auto list = read_list();
    const std::optional<size_t> position = position_in(*list, served.release);
    if (!position || versions[i] > last_version_under(*list, *position, tables_[i].name)) {
      return std::nullopt;
    }
    served.checked_versions[i] = versions[i];
  }
  return version;
}

void ReleaseFollower::run() {
  while (true) {
    const bool is_in_release = step();
    std::unique_lock lock(mutex_);
    const auto pause = is_in_release ? kPauseInRelease : kPauseBetweenReleases;
    if (own_->wake.wait_for(lock, pause, [this] { return stopping_; })) return;
  }
}

bool ReleaseFollower::step() try {
  const auto list = read_list();
  const std::vector<Release>& releases = list->releases;
  const std::optional<size_t> served =
      served_ ? position_in(*list, served_->release) : std::nullopt;
  for (const Member& table : tables_) {
    // A table that is held back is not the cause.
    if (table.host->memory().header().awaited_release > 0) continue;
    if (table.host->version() >= releases.back().table(table.name).version) continue;
    if (const std::string why = table.host->needs_reload(); !why.empty()) fail(why);
  }
  if (served && *served + 1 == releases.size()) {
    report("");
    return false;
  }
  if (served_ && releases.back().version <= allowed_) fail("its releases have been replaced");
  // The earliest release that can be served is taken, as each table can stage only one version.
  for (size_t i = served ? *served + 1 : 0; i < releases.size(); ++i) {
    if (releases[i].version < allowed_) continue;
    if (!can_stop_at(*list, i)) continue;
    if (!load_weights_of(releases[i])) continue;
    if (!served_ || tables_are_ready_for(releases[i])) switch_to(releases[i]);
    break;
  }
  report("");
  return true;
} catch (const std::exception& error) {
  next_ = {};  // A load that failed may have spoiled what the one before it had staged.
  report(error.what());
  return false;
}

// A table may have been loaded at a later release, or have skipped this one after a compaction.
bool ReleaseFollower::can_stop_at(const ReleaseList& list, size_t position) const {
  const Release& release = list.releases[position];
  return std::none_of(tables_.begin(), tables_.end(), [&](const Member& table) {
    const uint64_t version = table.host->newest_version();
    const bool skips = version < release.table(table.name).version &&
                       table.host->memory().header().awaited_release > release.version;
    return skips || version > last_version_under(list, position, table.name);
  });
}

bool ReleaseFollower::tables_are_ready_for(const Release& release) const {
  return std::all_of(tables_.begin(), tables_.end(), [&](const Member& table) {
    return table.host->version() >= release.table(table.name).version ||
           table.host->memory().header().awaited_release > allowed_;
  });
}

bool ReleaseFollower::load_weights_of(const Release& release) {
  if (!follows_weights_ || release.weights == current_.id) return true;
  if (next_.loaded && next_.id == release.weights) return true;
  if (!source_.load) {
    fail("version ", release.version, " has other weights than the model was loaded with. Load it ",
         "again; a repository from `hotrow serve --write-only` must first be written again");
  }
  if (auto loaded = source_.load(release.weights)) next_ = {release.weights, std::move(loaded)};
  return next_.loaded && next_.id == release.weights;
}

void ReleaseFollower::switch_to(const Release& release) {
  const bool has_new_weights = follows_weights_ && release.weights != current_.id;
  const bool overwrites = has_new_weights && source_.overwrite;
  auto next = std::make_shared<Served>(Served{release,
                                              has_new_weights ? next_ : current_,
                                              {},
                                              std::vector<std::atomic<uint64_t>>(tables_.size())});
  for (size_t i = 0; i < tables_.size(); ++i) {
    next->first_versions.push_back(release.table(tables_[i].name).version);
    next->checked_versions[i] = next->first_versions[i];
  }
  const auto serve = [this](std::shared_ptr<const Served> served) {
    const std::lock_guard lock(mutex_);
    served_ = std::move(served);
  };
  if (overwrites) {
    serve(nullptr);
    while (running_requests_ > 0) std::this_thread::sleep_for(kDrainPause);
  }
  allow(release.version, false);
  if (overwrites) source_.overwrite();
  serve(std::move(next));
  // Keeping the old weights until the next switch spares a request the work of freeing them.
  if (has_new_weights) retired_ = std::exchange(current_, std::exchange(next_, {}));
}

void ReleaseFollower::allow(uint64_t release, bool needs_reload) {
  allowed_ = release;
  for (const Member& table : tables_) table.epochs->allow_release(release, needs_reload);
}

void ReleaseFollower::report(const std::string& problem) {
  const uint64_t version = served_ ? served_->release.version : 0;
  const Obstacle obstacle = problem.empty() ? Obstacle::kNone : Obstacle::kFailed;
  own_->status.post(
      {version, kMaxChanges, bundle_is_replaced_ ? Obstacle::kFilesReplaced : obstacle});
  const std::string message =
      problem.empty() ? "" : concat(bundle_, ": cannot serve its next version: ", problem);
  if (message == problem_) return;
  if (!message.empty() && served_) log_warning(message);
  // The tables that we hold back then ask for a reload, and so the new model gets fresh copies.
  allow(allowed_, !problem.empty());
  const std::lock_guard lock(mutex_);
  problem_ = message;
}

std::optional<ModelProgress> ReleaseFollower::progress() {
  std::unique_lock lock(mutex_);
  const std::shared_ptr<const Served> served = served_;
  lock.unlock();
  if (!served) return std::nullopt;
  ModelProgress model{served->release.version, served->release.time, 0};
  std::vector<uint64_t> versions;
  for (const Member& member : tables_) {
    const TableProgress table = member.host->progress();
    versions.push_back(table.version);
    model.time = std::max(model.time, table.time);
    model.lag_seconds = std::max(model.lag_seconds, table.lag_seconds);
  }
  try {
    model.version = version_of(*served, versions).value_or(model.version);
    const auto list = read_list();
    for (const Release& later : list->releases) {
      if (later.version <= served->release.version) continue;
      model.lag_seconds = std::max(model.lag_seconds, unix_time() - later.time);
    }
  } catch (const Error&) {
    // The thread reports a list that cannot be read.
  }
  return model;
}

ModelProgress model_progress(const HostTable& table) {
  auto& [mutex, all] = follower_registry();
  const std::lock_guard lock(mutex);
  for (auto follower = all.rbegin(); follower != all.rend(); ++follower) {
    for (const ReleaseFollower::Member& member : (*follower)->tables_) {
      if (member.host.get() != &table) continue;
      if (const auto progress = (*follower)->progress()) return *progress;
    }
  }
  const TableProgress own = table.progress();
  return {own.version, own.time, own.lag_seconds};
}

}  // namespace hotrow
