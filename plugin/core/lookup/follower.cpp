#include "core/lookup/follower.h"

#include <utility>

#include "core/base/log.h"

namespace hotrow {
namespace {

using namespace std::chrono_literals;

constexpr std::chrono::milliseconds kBusyPause = 1ms, kPollPause = 20ms, kStandbyPause = 200ms;

}  // namespace

Follower::Follower(const TableConfig& config, uint64_t source, TableMemory memory, Epochs& epochs,
                   StoreClient* store)
    : config_(config),
      source_(source),
      memory_(memory),
      epochs_(epochs),
      store_(store),
      status_(config.folder) {
  // A table that has just been loaded shows as followed by the time that the load returns.
  if (epochs_.generation() == 0) take_over();
  thread_ = std::thread([this] {
    try {
      run();
    } catch (const TableWriter::Stopped&) {
    } catch (const std::exception& error) {
      memory_.header().is_stalled = true;
      log_error(concat("table '", config_.name, "' no longer follows its updates: ", error.what()));
    }
  });
}

Follower::~Follower() {
  {
    const std::lock_guard lock(mutex_);
    stopping_ = true;
  }
  wake_.notify_all();
  thread_.join();
}

void Follower::run() {
  std::chrono::milliseconds pause = kPollPause;
  while (!stopping_) {
    if (!writer_) take_over();
    if (writer_ && follow()) {
      pause = kBusyPause;
      continue;
    }
    const bool hurries = writer_ && obstacle_ == Obstacle::kNone;
    pause = hurries ? std::min(pause + kBusyPause, kPollPause) : kStandbyPause;
    std::unique_lock lock(mutex_);
    wake_.wait_for(lock, pause, [this] { return stopping_.load(); });
  }
}

void Follower::take_over() {
  if (!epochs_.try_to_write()) {
    // The writer speaks for us, unless it stands for another folder.
    const bool shared = epochs_.has_other_sources();
    return shared ? status_.post({0, kMaxChanges, Obstacle::kSharedWithOtherFiles})
                  : status_.withdraw();
  }
  writer_.emplace(config_, memory_, epochs_, stopping_);
  if (store_) tier_.emplace(config_, memory_, epochs_, *writer_, *store_);
  report(Obstacle::kNone);
}

bool Follower::follow() {
  bool worked = false;
  try {
    if (pending_.empty()) read_log();
    while (!pending_.empty() && pending_.front().version <= memory_.version()) pending_.pop_front();
    // Only a reload makes room.
    if (!pending_.empty() && obstacle_ == Obstacle::kNoRoom) return false;
    const Obstacle obstacle = pending_.empty() ? Obstacle::kNone : apply(pending_.front());
    worked = !pending_.empty() && obstacle == Obstacle::kNone;
    if (worked) pending_.pop_front();
    has_failed_ &= !worked;
    if (obstacle == Obstacle::kNoRoom) {
      const LogRecord& record = pending_.front();
      report(obstacle,
             concat("version ", record.version, " changes ", record.upserts + record.deletes,
                    " keys, and there is room for ", writer_->room(),
                    ". It is safe in the log: reload the model to serve ",
                    "it, with a larger spare_rows_per_table for the next time"));
    } else {
      report(obstacle, "its memory is shared with another version of the model, until one unloads");
    }
  } catch (const Error& error) {
    // It may have been a torn tail, which a careful second look will leave out.
    if (std::exchange(has_failed_, true)) report(Obstacle::kBadLog, error.what());
    log_.reset();
    pending_.clear();
  }
  return (tier_ && tier_->maintain()) || worked;
}

// A compaction replaces the file. The old one is complete by then, and is read to its end first.
void Follower::read_log() {
  if (!log_) return adopt_log();
  const bool replaced = !log_->file().is_still_at_path();
  for (const LogRecord& record : log_->read_new(!has_failed_)) pending_.push_back(record);
  if (pending_.empty() && replaced) {
    log_.reset();
    adopt_log();
  }
}

void Follower::adopt_log() {
  auto found = UpdateLog::open(config_.folder, config_.format.width);
  if (!found) return;
  TableHeader& header = memory_.header();
  const std::vector<LogRecord> records = found->read_new();
  // A log that has lost versions that we serve will give their numbers to others.
  if ((records.empty() ? 0 : records.back().version) < memory_.version()) header.lineage = 0;
  if (fingerprint_files(config_.folder) != header.fingerprint ||
      (memory_.version() > 0 && found->lineage() != header.lineage)) {
    fail("the files or the log in ", config_.folder, " have been replaced; reload the model");
  }
  pending_.assign(records.begin(), records.end());
  log_ = std::move(found);
}

Obstacle Follower::apply(const LogRecord& record) {
  // We say that the table differs and then look for sharers; they take a seat and then look here.
  TableHeader& header = memory_.header();
  if (!header.differs_from_files.exchange(true)) {
    if (epochs_.has_other_sources()) {
      header.differs_from_files = false;
      return Obstacle::kSharedWithOtherFiles;
    }
    header.follow(source_, config_.folder);
  }
  header.lineage = log_->lineage();
  const Delta delta = log_->read(record);
  if (tier_) {
    tier_->apply(delta, record.version);
    return Obstacle::kNone;
  }
  return writer_->apply(delta, record.version) ? Obstacle::kNone : Obstacle::kNoRoom;
}

void Follower::report(Obstacle obstacle, const std::string& message) {
  if (obstacle != Obstacle::kNone && obstacle != obstacle_) {
    log_warning(
        concat("table '", config_.name, "' stays at version ", memory_.version(), ": ", message));
  }
  obstacle_ = obstacle;
  memory_.header().is_stalled = obstacle == Obstacle::kNoRoom || obstacle == Obstacle::kBadLog;
  status_.post({memory_.version(), tier_ ? kMaxChanges : writer_->room(), obstacle});
}

}  // namespace hotrow
