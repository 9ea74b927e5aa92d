// Loading a table: its files, and then its log replayed over them.
#include <future>
#include <random>

#include "core/base/log.h"
#include "core/table/table_files.h"
#include "core/updates/update_log.h"

namespace hotrow {
namespace {

// A log as its net effect. Its changes are numbered in order, and only each key's last one counts.
class Replay {
 public:
  Replay(const TableConfig& config, const TableFiles& files)
      : config_(config), log_(UpdateLog::open(config.folder, config.format.width)) {
    if (!log_) return;
    records_ = log_->read_new();
    log_->check_tail();
    if (log_->end() < log_->file().size()) {
      log_warning(concat(log_->file().path(), ": ignoring an unfinished update at its end"));
    }
    for (const LogRecord& record : records_) {
      const Delta delta = log_->read(record);
      add_changes(delta.deleted, false);
      add_changes(delta.keys, true);
    }
    if (keys_.size() > kMaxRows)
      fail(log_->file().path(), ": too long; run hotrow update --compact");
    if (!keys_.empty()) find_new_keys(files);
  }

  // Those that the files lack.
  const std::vector<int64_t>& new_keys() const { return new_keys_; }

  // The index already holds the new keys.
  void apply(const TableMemory& memory) const {
    if (records_.empty()) return;
    const HostIndex index = memory.index();
    std::byte* const rows = memory.rows();
    uint64_t number = 0;
    for (const LogRecord& record : records_) {
      for (const uint64_t end = number + record.deletes; number < end; ++number) {
        IndexEntry* entry = is_last_[number] ? index.find(keys_[number]) : nullptr;
        if (entry) entry->location = kNowhere;
      }
      log_->read(record).read_rows([&](uint64_t i, const float* values) {
        if (!is_last_[number + i]) return;
        const uint64_t row = index.find(keys_[number + i])->location;
        if (!encode_row(config_.format, values, rows + row * config_.format.bytes())) {
          fail_to_encode(config_.format, concat(log_->file().path(), ": key ", keys_[number + i]));
        }
      });
      number += record.upserts;
    }
    TableHeader& header = memory.header();
    header.lineage = log_->lineage();
    header.versions[0] = records_.back().version;
    header.differs_from_files = true;
  }

 private:
  void add_changes(const std::vector<int64_t>& keys, bool upsert) {
    for (const int64_t key : keys) keys_.push_back(index_key(key, config_.keys_are_32_bit));
    is_upsert_.resize(keys_.size(), upsert);
  }

  void find_new_keys(const TableFiles& files) {
    const LocalIndex last_changes(keys_);
    const IndexView& index = last_changes.view();
    is_last_.resize(keys_.size());
    for (uint64_t i = 0; i < index.size(); ++i) {
      if (index.entries[i].location != kNowhere) is_last_[index.entries[i].location] = true;
    }
    std::vector<bool> in_files(keys_.size());
    files.for_keys([&](uint64_t, const std::vector<int64_t>& keys) {
      for (uint64_t i = 0; i < keys.size(); ++i) {
        if (i + kPrefetchDistance < keys.size()) index.prefetch(keys[i + kPrefetchDistance]);
        if (const IndexEntry* entry = index.find(keys[i])) in_files[entry->location] = true;
      }
    });
    for (uint64_t i = 0; i < keys_.size(); ++i) {
      if (is_last_[i] && is_upsert_[i] && !in_files[i]) new_keys_.push_back(keys_[i]);
    }
  }

  const TableConfig& config_;
  const std::unique_ptr<UpdateLog> log_;
  std::vector<LogRecord> records_;
  std::vector<int64_t> keys_, new_keys_;
  std::vector<bool> is_upsert_, is_last_;
};

std::unique_ptr<Segment> create_segment(const TableConfig& config, const std::string& name,
                                        uint64_t table_rows) {
  const TableShape shape = shape_table(config, table_rows);
  auto segment = Segment::create(name, shape.bytes());
  TableHeader& header = TableMemory(*segment).header();
  header.shape = shape;
  header.id = uint64_t{std::random_device()()} << 32 | std::random_device()();
  header.fingerprint = fingerprint_files(config.folder);
  return segment;
}

std::unique_ptr<Segment> create_tier(const TableConfig& config, const std::string& name) {
  auto segment = create_segment(config, name, count_file_rows(config));
  const TableMemory memory(*segment);
  IndexBuilder{memory.index()};
  memory.header().differs_from_files = true;
  return segment;
}

}  // namespace

std::unique_ptr<Segment> load_table(const TableConfig& config, const std::string& segment_name,
                                    const Progress& progress) {
  if (config.is_tiered()) return create_tier(config, segment_name);
  const TableFiles files(config);
  const Replay replay(config, files);
  const std::vector<int64_t>& new_keys = replay.new_keys();
  auto segment = create_segment(config, segment_name, files.rows() + new_keys.size());
  const TableMemory memory(*segment);
  auto indexing = std::async(std::launch::async, [&] {
    IndexView index = memory.index();
    memory.header().duplicate_keys = build_index(index, [&](IndexBuilder& builder) {
      files.for_keys([&](uint64_t, const auto& keys) { builder.add(keys.data(), keys.size()); });
      builder.add(new_keys.data(), new_keys.size());
    });
    memory.header().index_seed = index.seed;
  });
  files.load_rows(memory.rows(), progress);
  indexing.get();
  replay.apply(memory);
  return segment;
}

uint64_t count_table_rows(const TableConfig& config) {
  if (config.is_tiered()) return count_file_rows(config);
  const TableFiles files(config);
  return files.rows() + Replay(config, files).new_keys().size();
}

}  // namespace hotrow
