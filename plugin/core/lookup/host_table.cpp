// Opening a table: finding a copy to share, or loading one. host_lookup.cpp has the lookups.
#include "core/lookup/host_table.h"

#include <unistd.h>

#include <cstdlib>
#include <filesystem>

#include "core/base/checksum.h"
#include "core/base/shared_pool.h"
#include "core/config/narrow_file.h"
#include "core/lookup/follower.h"
#include "core/lookup/table_load.h"

namespace hotrow {
namespace {

// Part of a segment's name, so that builds with different layouts never share one.
constexpr int kLayoutVersion = 6;
// Long enough to reload a table of several hundred gigabytes.
constexpr double kDefaultStaleSeconds = 300;

// The settings that determine a segment's layout.
std::string describe_format(const TableConfig& config) {
  std::string text =
      concat(config.format.width, kStorageNames[static_cast<int>(config.format.storage)],
             config.keys_are_32_bit, ' ', config.spare_rows.value_or(0), ' ',
             allows_direct_addressing(config));
  if (config.is_tiered()) {
    text += concat(store_socket(config), config.model, '.', config.name, ' ',
                   config.tier.budget_bytes.value_or(0));
  }
  return text;
}

// Identifies the files that a handle is opened for, and their format in memory. It is never zero.
uint64_t source_of(const TableConfig& config) {
  return 1 | hash_text(concat(config.folder, identity_of(config.folder + "/key"), ' ',
                              identity_of(rows_path(config.folder)), ' ', describe_format(config)));
}

// Identifies a table across the versions of its model.
std::string role_of(const TableConfig& config) {
  if (config.served_as.empty()) return concat("model ", config.model, ' ', config.name);
  return concat("served ", config.served_as, ' ', config.name);
}

// A segment is named FORMAT-ROWS@@ROLE, so that most can be ruled out without being opened.
std::string format_prefix(const TableConfig& config) {
  return concat("hotrow", kLayoutVersion, '-', std::hex, hash_text(describe_format(config)), '-');
}

std::string role_suffix(const TableConfig& config) {
  return concat('@', std::hex, hash_text(role_of(config)));
}

std::unique_ptr<Segment> find_segment(const std::string& prefix, const std::string& suffix,
                                      const Segment::Filter& accepts) {
  const auto has_name = [&](const std::string& name) {
    return name.rfind(prefix, 0) == 0 && name.find(suffix) != std::string::npos;
  };
  return Segment::attach(has_name, accepts);
}

// A copy may be held back for good before its follower has got far enough to say so.
bool is_held_back(const TableMemory& memory) {
  if (!memory.header().epochs.has_holder_that_needs_reload()) return false;
  const TablePlace place(memory.header().folder);
  const auto list = ReleaseFile(place.bundle).read();
  return list && memory.version() < list->releases.back().table(place.name).version;
}

bool follows_its_log(const Segment& segment) {
  const TableMemory memory(segment);
  return !memory.header().is_stalled() && !is_held_back(memory);
}

// A copy whose log was deleted serves on, but a new load must give what the folder holds now.
bool is_up_to_date(const Segment& segment) {
  const TableMemory memory(segment);
  const bool has_log = !identity_of(concat(memory.header().folder, "/updates.log")).empty();
  return follows_its_log(segment) && (memory.version() == 0 || has_log);
}

// The folder may have a copy of the log that the other table follows.
bool has_same_updates(const TableConfig& config, const TableHeader& other) {
  const auto log = UpdateLog::open(config.folder, config.format.width);
  const std::vector<LogRecord> records = log ? log->read_new() : std::vector<LogRecord>();
  if (records.empty() || config.is_tiered()) return records.empty() && !other.differs_from_files;
  return log->lineage() == other.lineage && records.back().version == other.last_record.version &&
         records.back().crc == other.last_record.crc;
}

double stale_seconds() {
  const char* variable = std::getenv("HOTROW_STALE_SECONDS");
  if (!variable) return kDefaultStaleSeconds;
  char* end;
  const double seconds = std::strtod(variable, &end);
  if (end == variable || *end != '\0' || !(seconds >= 0)) {
    fail("HOTROW_STALE_SECONDS: found '", variable, "', expected a number of seconds");
  }
  return seconds;
}

}  // namespace

std::shared_ptr<HostTable> HostTable::open(const TableConfig& as_written,
                                           const Progress& progress) {
  static auto& pool = *new SharedPool<HostTable>;
  stale_seconds();  // Report a mistyped value now, and not when the table stalls.
  // The log is followed by its path, which must outlast any link that led to it.
  TableConfig config = as_written;
  std::error_code error;
  const std::string resolved = std::filesystem::weakly_canonical(config.folder, error);
  if (!error) config.folder = resolved;
  return pool.get(
      concat(source_of(config), config.frozen ? role_of(config) : ""),
      [&] {
        return std::shared_ptr<HostTable>(new HostTable(config, as_written.folder, progress));
      },
      [&](const HostTable& table) {
        return config.frozen ? follows_its_log(table.segment()) : is_up_to_date(table.segment());
      });
}

HostTable::HostTable(const TableConfig& config, const std::string& folder_as_written,
                     const Progress& progress)
    : config_(config), source_(source_of(config)), process_(getpid()) {
  if (config_.is_tiered()) store_ = std::make_unique<StoreClient>(config_);
  if (config_.frozen) {
    open_frozen(folder_as_written, progress);
  } else {
    attach_or_load(folder_as_written, progress);
  }
  follower_ = std::make_unique<Follower>(config_, source_, *segment_, *epochs_, store_.get());
}

HostTable::~HostTable() {
  // In a forked child the follower has no thread to stop, and its locks belong to the parent.
  if (getpid() != process_) static_cast<void>(follower_.release());
}

void HostTable::register_handle() { epochs_ = new_registration(); }

std::unique_ptr<Epochs> HostTable::new_registration() const {
  return std::make_unique<Epochs>(memory().header().epochs, source_);
}

// While a cache is in the previous generation, the writer cannot reuse that one's parity.
uint64_t HostTable::oldest_version_in_use() const {
  const TableHeader& header = memory().header();
  while (true) {
    const uint32_t generation = epochs_->generation();
    const uint64_t current = header.versions[generation % 2];
    const uint64_t previous = header.versions[(generation + 1) % 2];
    const bool lags = caches_by_parity_[(generation + 1) % 2] > 0;
    if (generation == epochs_->generation()) return lags ? std::min(previous, current) : current;
  }
}

TableProgress HostTable::progress() const {
  const TableHeader& header = memory().header();
  const uint64_t served = version(), logged = header.logged_version;
  const double lag = logged > served ? std::max(unix_time() - header.next_version_time, 0.0) : 0;
  return {served, header.free_rows, header.version_time, lag};
}

// Keeps the table that an earlier version of the model loaded, and goes on following its log.
void HostTable::open_frozen(const std::string& folder_as_written, const Progress& progress) {
  const std::string prefix = format_prefix(config_), role = role_suffix(config_);
  segment_ = find_segment(prefix, role, follows_its_log);
  if (segment_) {
    source_ = memory().header().source;
    config_.folder = memory().header().folder;
    register_handle();
    return;
  }
  if (const auto stalled = find_segment(prefix, role, [](const Segment&) { return true; })) {
    const TableHeader& header = TableMemory(*stalled).header();
    config_.folder = header.folder;
    source_ = source_of(config_);
    attach_or_load(config_.folder, progress);
    if (digest() != header.digest) {
      fail("table '", config_.name, "' cannot stay frozen: it needs a reload, and its files in ",
           config_.folder, " have been replaced");
    }
    return;
  }
  if (!config_.served_as.empty()) {
    fail("table '", config_.name, "' cannot be frozen: the served version of '", config_.served_as,
         "' has no table of that name with the same width, storage, spare rows, placement and "
         "store");
  }
  attach_or_load(folder_as_written, progress);  // As in HPS, the first load reads the files.
}

void HostTable::attach_or_load(const std::string& folder_as_written, const Progress& progress) {
  // With this lock, processes that start together load the table once.
  std::optional<PathLock> loading;
  if (std::getenv("HOTROW_TABLE_OWNER")) loading.emplace(config_.folder + "/key");
  const std::string prefix = concat(format_prefix(config_), count_file_rows(config_), '@');
  const std::string role = role_suffix(config_);

  segment_ = find_segment(prefix, "", [&](const Segment& segment) {
    return is_up_to_date(segment) && TableMemory(segment).header().epochs.has_source(source_);
  });
  if (segment_) return register_handle();

  const RecordedChecksums recorded = read_recorded_checksums(folder_as_written);
  if (!config_.served_as.empty()) {
    segment_ = find_segment(prefix, role, [&](const Segment& segment) {
      return follows_its_log(segment) && attach_if_equal(segment, recorded);
    });
    if (segment_) return;
  }

  segment_ = load_table(config_, recorded, prefix + role, progress);
  memory().header().follow(source_, config_.folder);
  register_handle();
  segment_->publish();
}

// Registering first keeps the table from changing while we compare. Follower::apply says why.
bool HostTable::attach_if_equal(const Segment& segment, const RecordedChecksums& recorded) {
  TableHeader& other = TableMemory(segment).header();
  if (recorded.digest && *recorded.digest != other.digest) return false;
  if (sample_checksum(config_.folder) != other.sample_checksum) return false;
  auto registration = std::make_unique<Epochs>(other.epochs, source_);
  if (other.is_applying || !has_same_updates(config_, other)) return false;
  const TableFiles files(config_);
  IntegrityCheck check = files.start_check(recorded);
  const uint64_t digest = files.load_rows(nullptr, {});
  if (digest != other.digest) return false;
  check.finish(digest);
  epochs_ = std::move(registration);
  return true;
}

std::string HostTable::describe_obstacle() const {
  return concat("table '", config_.name, "' stays at version ", version(), ": ",
                explain(obstacle()));
}

std::string HostTable::needs_reload() const {
  return is_fixed_by_reload(obstacle()) ? describe_obstacle() : "";
}

void HostTable::fail_after_grace_period() const {
  const double seconds = memory().header().seconds_stalled();
  if (seconds <= stale_seconds()) return;
  throw StoreError(concat(describe_obstacle(), ". Its rows have been out of date for ",
                          static_cast<int64_t>(seconds),
                          " s, longer than HOTROW_STALE_SECONDS allows"));
}

}  // namespace hotrow
