#include "core/lookup/follower.h"

#include <algorithm>

#include "core/base/log.h"
#include "core/table/table_digest.h"

namespace hotrow {
namespace {

using namespace std::chrono_literals;

// The writer polls quickly after an update, and backs off to kPollPause while the log is quiet.
constexpr std::chrono::milliseconds kBusyPause = 1ms, kPollPause = 20ms, kStandbyPause = 200ms;

}  // namespace

const char* explain(Obstacle obstacle) {
  switch (obstacle) {
    case Obstacle::kNone:
      break;
    case Obstacle::kNoRoom:
      return "it has too few spare rows for the next version, which is safe in the log. A reload "
             "makes room, and a larger spare_rows_per_table makes reloads rarer";
    case Obstacle::kShared:
      return "it shares its memory with another version of the model until one of them unloads";
    case Obstacle::kBadLog:
      return "its update log cannot be read";
    case Obstacle::kLogMissing:
      return "its update log has been deleted. Restore the log, or reload the model to serve the "
             "table's files as they are";
    case Obstacle::kLogReplaced:
      return "its update log has been replaced, so it needs a reload";
    case Obstacle::kFilesReplaced:
      return "its files have been replaced and then updated, so it needs a reload";
    case Obstacle::kFailed:
      return "applying an update failed, so it needs a reload";
  }
  return "";
}

Follower::Follower(const TableConfig& config, uint64_t source, const Segment& segment,
                   Epochs& epochs, StoreClient* store)
    : config_(config),
      source_(source),
      copy_(segment.id()),
      memory_(segment),
      epochs_(epochs),
      store_(store),
      place_(config.folder),
      releases_(place_.bundle),
      status_(config.folder),
      role_(config.folder) {
  // A table that has just been loaded must have posted its status by the time the load returns.
  if (epochs_.generation() == 0) try_to_become_writer();
  if (!writer_) stand_by();
  thread_ = std::thread([this] {
    try {
      run();
    } catch (const TableWriter::Stopped&) {
      // The handle is closing, and the next writer will finish the update.
    } catch (const std::exception& error) {
      report(Obstacle::kFailed, error.what());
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
    if (!writer_) try_to_become_writer();
    if (writer_) {
      const bool has_applied = step();
      const bool tier_is_busy = tier_ && tier_->maintain();
      if (has_applied || tier_is_busy) {
        pause = kBusyPause;
        continue;
      }
    }
    const bool is_following = writer_ && memory_.header().obstacle == Obstacle::kNone;
    pause = is_following ? std::min(pause + kBusyPause, kPollPause) : kStandbyPause;
    std::unique_lock lock(mutex_);
    wake_.wait_for(lock, pause, [this] { return stopping_.load(); });
  }
}

void Follower::try_to_become_writer() {
  if (epochs_.try_to_write()) {
    memory_.header().awaited_release = 0;
    writer_.emplace(config_, memory_, epochs_, stopping_);
    if (store_) tier_.emplace(config_, memory_, epochs_, *writer_, *store_);
    report(memory_.header().obstacle);
    role_.post_role(copy_, true);
  } else {
    stand_by();
  }
}

void Follower::stand_by() {
  if (epochs_.has_other_sources()) {
    // The writer may be following another folder, so ours needs a status of its own.
    status_.post({0, kMaxChanges, Obstacle::kShared});
    role_.withdraw();
  } else {
    role_.post_role(copy_, false);
    status_.withdraw();
  }
}

bool Follower::step() {
  if (memory_.header().obstacle == Obstacle::kNoRoom) {
    report(Obstacle::kNoRoom);  // Only a reload makes room, so there is nothing to retry.
    return false;
  }
  try {
    Obstacle obstacle = pending_.empty() ? read_log() : Obstacle::kNone;
    while (!pending_.empty() && pending_.front().version <= memory_.version()) pending_.pop_front();
    note_backlog();
    bool has_applied = false;
    std::string detail;
    if (!pending_.empty()) {
      const LogRecord& record = pending_.front();
      obstacle = apply(record);
      has_applied = obstacle == Obstacle::kNone;
      if (obstacle == Obstacle::kNoRoom) {
        detail = concat("version ", record.version, " changes ", record.upserts + record.deletes,
                        " keys, and there is room for ", writer_->room());
      }
    }
    last_step_failed_ = false;
    report(obstacle, detail);
    return has_applied;
  } catch (const Error& error) {
    // One failure may come from reading while a writer truncated a torn tail, so look again.
    if (last_step_failed_) report(Obstacle::kBadLog, error.what());
    last_step_failed_ = true;
    log_.reset();
    pending_.clear();
    return false;
  }
}

// Compaction replaces the file. The old one is complete by then, and is read to its end first.
Obstacle Follower::read_log() {
  if (log_) {
    const bool is_replaced = !log_->file().is_still_at_path();
    for (const LogRecord& record : log_->read_new()) pending_.push_back(record);
    if (!pending_.empty() || !is_replaced) return Obstacle::kNone;
    log_.reset();
  }
  return open_log();
}

Obstacle Follower::open_log() {
  std::unique_ptr<UpdateLog> log = UpdateLog::open(config_.folder, config_.format.width);
  if (!log) return memory_.version() > 0 ? Obstacle::kLogMissing : Obstacle::kNone;
  const std::vector<LogRecord> records = log->read_new();
  log->check_tail();
  if (!is_for_our_files(*log)) return Obstacle::kFilesReplaced;
  if (!holds_applied_versions(*log, records)) {
    // This log will reuse our version numbers for other rows, so never follow its lineage again.
    if (log->lineage() == memory_.header().lineage) memory_.header().lineage = 0;
    return Obstacle::kLogReplaced;
  }
  pending_.assign(records.begin(), records.end());
  log_ = std::move(log);
  return Obstacle::kNone;
}

bool Follower::is_for_our_files(const UpdateLog& log) const {
  const TableHeader& header = memory_.header();
  // We never read a tiered table's files in full. Its store does, and checks the log against them.
  if (tier_) return sample_checksum(config_.folder) == header.sample_checksum;
  return log.is_for(header.digest, header.sample_checksum);
}

bool Follower::holds_applied_versions(const UpdateLog& log,
                                      const std::vector<LogRecord>& records) const {
  const TableHeader& header = memory_.header();
  const uint64_t version = memory_.version();
  if (version == 0) return true;
  if (log.lineage() != header.lineage || records.empty() || records.back().version < version) {
    return false;
  }
  // A copy of our log that has since had other updates has the same lineage, but other records.
  return std::none_of(records.begin(), records.end(), [&](const LogRecord& record) {
    return record.version == header.last_record.version && !record.is_compacted() &&
           record.crc != header.last_record.crc;
  });
}

Obstacle Follower::apply(const LogRecord& record) {
  // Set the flag, then look for handles of other files. HostTable::attach_if_equal registers its
  // handle, then reads the flag. So either it sees the flag and loads a copy, or we see it and
  // wait.
  TableHeader& header = memory_.header();
  header.is_applying = true;
  if (epochs_.has_other_sources()) {
    header.is_applying = false;
    return Obstacle::kShared;
  }
  header.differs_from_files = true;
  if (header.source != source_) header.follow(source_, config_.folder);
  header.lineage = log_->lineage();
  const Delta delta = log_->read(record);
  const double time = log_->time_of(record);
  if (tier_) {
    // Its store moves on by itself, so holding this table back would only keep lookups waiting.
    tier_->apply(delta, record.version);
  } else {
    const auto list = releases_.read();
    const uint64_t release = list ? list->release_of(place_.name, record.version) : 0;
    if (!writer_->apply(delta, record.version, [&] { wait_for_models(release); })) {
      return Obstacle::kNoRoom;
    }
  }
  header.last_record = {record.version, record.crc};
  header.version_time = time;
  header.is_applying = false;
  return Obstacle::kNone;
}

void Follower::wait_for_models(uint64_t release) {
  memory_.header().awaited_release = release;
  while (true) {
    const Epochs::Hold hold = epochs_.wait_for_allowance(release, kPollPause);
    if (hold == Epochs::Hold::kNone) break;
    if (stopping_) throw TableWriter::Stopped();
    if (hold == Epochs::Hold::kUntilReload) {
      report(Obstacle::kFailed, "its model cannot serve the release that the update belongs to");
    } else {
      report(Obstacle::kNone);
    }
    epochs_.free_dead_slots();
  }
  if (memory_.header().obstacle != Obstacle::kNone) report(Obstacle::kNone);
  memory_.header().awaited_release = 0;
}

void Follower::note_backlog() {
  if (pending_.empty()) return;
  TableHeader& header = memory_.header();
  header.next_version_time = log_->time_of(pending_.front());
  header.logged_version = pending_.back().version;
}

void Follower::report(Obstacle obstacle, const std::string& detail) {
  TableHeader& header = memory_.header();
  if (obstacle != header.obstacle) {
    if (obstacle != Obstacle::kNone) {
      log_warning(concat("table '", config_.name, "' stays at version ", memory_.version(), ": ",
                         explain(obstacle), detail.empty() ? "" : " (" + detail + ")"));
    }
    header.set_obstacle(obstacle);
  }
  const uint64_t room = tier_ || !writer_ ? kMaxChanges : writer_->room();
  if (writer_) header.free_rows = writer_->spare_rows();
  status_.post({memory_.version(), room, obstacle});
}

}  // namespace hotrow
