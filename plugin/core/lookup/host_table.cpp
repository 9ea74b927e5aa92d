// Opening a table: finding a copy to share, or loading one.
#include "core/lookup/host_table.h"

#include <unistd.h>

#include <filesystem>

#include "core/base/checksum.h"
#include "core/base/shared_pool.h"
#include "core/lookup/follower.h"

namespace hotrow {
namespace {

// Part of a segment's name, so that builds that disagree about the layout never share one.
constexpr int kLayoutVersion = 2;

// The settings that decide what a segment looks like inside.
std::string describe_format(const TableConfig& config) {
  const TierSettings& tier = config.tier;
  return concat(config.format.width, kStorageNames[static_cast<int>(config.format.storage)],
                config.keys_are_32_bit, ' ', config.spare_rows.value_or(0), ' ',
                config.is_tiered() ? concat(store_socket(config), config.model, '.', config.name,
                                            ' ', tier.budget_bytes.value_or(0))
                                   : "");
}

// Never zero.
uint64_t source_of(const TableConfig& config) {
  return 1 | hash_text(concat(config.folder, identity_of(config.folder + "/key"), ' ',
                              identity_of(config.folder + "/emb_vector"), ' ',
                              describe_format(config)));
}

// What a table has in common with its other versions.
std::string role_of(const TableConfig& config) {
  return concat(config.served_as, ' ', config.model, ' ', config.name);
}

bool has_updates(const TableConfig& config) {
  const auto log = UpdateLog::open(config.folder, config.format.width);
  return log && !log->read_new().empty();
}

}  // namespace

std::shared_ptr<HostTable> HostTable::open(const TableConfig& as_written,
                                           const Progress& progress) {
  static auto& pool = *new SharedPool<HostTable>;
  // The log is followed by its path, which must outlast any link that led to it.
  TableConfig config = as_written;
  std::error_code error;
  const std::string resolved = std::filesystem::weakly_canonical(config.folder, error);
  if (!error) config.folder = resolved;
  const uint64_t source = source_of(config);
  return pool.get(
      concat(source, config.frozen ? role_of(config) : ""),
      [&] { return std::shared_ptr<HostTable>(new HostTable(config, source, progress)); },
      [](const HostTable& table) { return !table.memory().header().is_stalled; });
}

HostTable::HostTable(const TableConfig& config, uint64_t source, const Progress& progress)
    : config_(config), source_(source), process_(getpid()) {
  if (config_.is_tiered()) store_ = std::make_unique<StoreClient>(config_);
  find_or_load(progress);
  follower_ = std::make_unique<Follower>(config_, source_, memory(), *epochs_, store_.get());
}

HostTable::~HostTable() {
  // A forked child has no such thread to stop, and the follower's locks are its parent's.
  if (getpid() != process_) static_cast<void>(follower_.release());
}

// A segment's name lets most be ruled out unopened: its format, its files' rows, and its role.
void HostTable::find_or_load(const Progress& progress) {
  const std::string format =
      concat("hotrow", kLayoutVersion, '-', std::hex, hash_text(describe_format(config_)), '-');
  const std::string role = concat('@', std::hex, hash_text(role_of(config_)));
  const auto find = [&](const std::string& start, const std::string& end, auto suits) {
    segment_ = Segment::attach(
        [&](const std::string& name) {
          return name.rfind(start, 0) == 0 && name.find(end) != std::string::npos;
        },
        [&](const Segment& segment) {
          return !TableMemory(segment).header().is_stalled && suits(segment);
        });
    return segment_ != nullptr;
  };
  const auto join = [&] { epochs_ = std::make_unique<Epochs>(memory().header().epochs, source_); };

  // Processes that start together load once.
  std::optional<PathLock> turn;
  if (std::getenv("HOTROW_TABLE_OWNER")) turn.emplace(config_.folder + "/key");
  if (config_.frozen && find(format, role, [](const Segment&) { return true; })) {
    source_ = memory().header().source;
    config_.folder = memory().header().folder;
    return join();
  }
  const std::string sized = concat(format, count_file_rows(config_), '@');
  const auto has_source = [&](const Segment& segment) {
    return TableMemory(segment).header().epochs.has_source(source_);
  };
  if (find(sized, "", has_source)) return join();
  const auto is_equal = [&](const Segment& segment) { return join_if_equal(segment); };
  if (!config_.served_as.empty() && find(sized, role, is_equal)) return;

  segment_ = load_table(config_, sized + role, progress);
  memory().header().follow(source_, config_.folder);
  join();
  segment_->publish();
}

// Our seat keeps the table from changing while we compare; see Follower::apply.
bool HostTable::join_if_equal(const Segment& segment) {
  const TableMemory other(segment);
  auto seat = std::make_unique<Epochs>(other.header().epochs, source_);
  if (other.header().differs_from_files || has_updates(config_) ||
      !TableFiles(config_).equals(other)) {
    return false;
  }
  epochs_ = std::move(seat);
  return true;
}

}  // namespace hotrow
