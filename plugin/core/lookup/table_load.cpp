#include "core/lookup/table_load.h"

#include <future>
#include <random>

#include "core/base/log.h"
#include "core/updates/replay.h"

namespace hotrow {
namespace {

// What a table's log changes in the rows of its files.
class LoggedChanges {
 public:
  LoggedChanges(const TableConfig& config, const TableFiles& files)
      : config_(config), log_(UpdateLog::open(config.folder, config.format.width)) {
    if (!log_) return;
    records_ = log_->read_new();
    log_->check_tail();
    if (log_->end() < log_->file().size()) {
      log_warning(concat(log_->file().path(), ": ignoring an unfinished update at its end"));
    }
    net_ = replay(*log_, records_, config.keys_are_32_bit);
    if (!net_.keys.empty()) find_new_keys(files);
  }

  // The upserted keys that the files do not have.
  const std::vector<int64_t>& new_keys() const { return new_keys_; }

  // Whether the table's keys are 0, 1, 2 and so on, with none added or deleted.
  bool leaves_keys_counting_up(const TableFiles& files) const {
    bool counts_up = files.rows() >= kFewestDirectRows && new_keys_.empty() && net_.deleted.empty();
    if (!counts_up) return false;
    int64_t next = 0;
    files.for_keys([&](const std::vector<int64_t>& keys) {
      for (const int64_t key : keys) counts_up &= key == next++;
    });
    return counts_up;
  }

  TableShape shape(const TableFiles& files) const {
    return shape_table(config_, files.rows() + new_keys_.size(), leaves_keys_counting_up(files));
  }

  // The files must be loaded, and the index must hold the new keys.
  void apply(const TableMemory& memory) const {
    if (!log_) return;
    TableHeader& header = memory.header();
    log_->check_is_for(header.digest, header.sample_checksum);
    if (records_.empty()) return;
    const HostIndex index = memory.index();
    for (const int64_t key : net_.deleted) {
      if (IndexEntry* entry = index.find(key)) entry->location = kNowhere;
    }
    write_rows(memory);
    header.lineage = log_->lineage();
    header.versions[0] = header.last_record.version = records_.back().version;
    header.last_record.crc = records_.back().crc;
    header.logged_version = records_.back().version;
    header.version_time = log_->time_of(records_.back());
    header.differs_from_files = true;
  }

 private:
  void find_new_keys(const TableFiles& files) {
    const LocalIndex upserted(net_.keys);
    const IndexView& index = upserted.view();
    std::vector<bool> is_in_files(net_.keys.size());
    files.for_keys([&](const std::vector<int64_t>& keys) {
      for (uint64_t i = 0; i < keys.size(); ++i) {
        if (i + kPrefetchDistance < keys.size()) index.prefetch(keys[i + kPrefetchDistance]);
        if (const IndexEntry* entry = index.find(keys[i])) is_in_files[entry->location] = true;
      }
    });
    for (uint64_t i = 0; i < net_.keys.size(); ++i) {
      if (!is_in_files[i]) new_keys_.push_back(net_.keys[i]);
    }
  }

  // Every row of the log is read, so that every checksum is verified, but only a key's last row
  // is written.
  void write_rows(const TableMemory& memory) const {
    const HostIndex index = memory.index();
    const RowFormat format = config_.format;
    std::byte* const rows = memory.rows();
    uint64_t next = 0;
    for (const LogRecord& record : records_) {
      log_->read(record).read_rows([&](uint64_t i, const float* values) {
        const uint64_t offset = record.rows_offset() + i * log_->row_bytes();
        if (next == net_.keys.size() || net_.row_offsets[next] != offset) return;
        const int64_t key = net_.keys[next++];
        const uint64_t row = index.direct_rows > 0 ? key : index.find(key)->location;
        if (!encode_row(format, values, rows + row * format.bytes())) {
          fail_to_encode(format, concat(log_->file().path(), ": key ", key));
        }
      });
    }
  }

  const TableConfig& config_;
  const std::unique_ptr<UpdateLog> log_;
  std::vector<LogRecord> records_;
  NetChange net_;
  std::vector<int64_t> new_keys_;
};

std::unique_ptr<Segment> create_segment(const TableConfig& config, const std::string& name,
                                        const TableShape& shape) {
  auto segment = Segment::create(name, shape.bytes());
  TableHeader& header = TableMemory(*segment).header();
  header.shape = shape;
  std::random_device random;
  header.id = std::uniform_int_distribution<uint64_t>()(random);
  header.sample_checksum = sample_checksum(config.folder);
  return segment;
}

std::unique_ptr<Segment> create_tier(const TableConfig& config, const std::string& name) {
  auto segment = create_segment(config, name, shape_of_files(config));
  const TableMemory memory(*segment);
  clear_index(memory.index());
  memory.header().differs_from_files = true;
  return segment;
}

}  // namespace

std::unique_ptr<Segment> load_table(const TableConfig& config, const RecordedChecksums& recorded,
                                    const std::string& segment_name, const Progress& progress) {
  if (config.is_tiered()) return create_tier(config, segment_name);
  const TableFiles files(config);
  IntegrityCheck check = files.start_check(recorded);
  const LoggedChanges changes(config, files);
  const std::vector<int64_t>& new_keys = changes.new_keys();
  auto segment = create_segment(config, segment_name, changes.shape(files));
  const TableMemory memory(*segment);
  TableHeader& header = memory.header();
  auto indexing = std::async(std::launch::async, [&] {
    IndexView index = memory.index();
    if (header.shape.is_direct) return clear_index(index);
    header.duplicate_keys = build_index(index, [&](IndexBuilder& builder) {
      files.for_keys([&](const auto& keys) { builder.add(keys.data(), keys.size()); });
      builder.add(new_keys.data(), new_keys.size());
    });
    header.index_seed = index.seed;
  });
  header.digest = files.load_rows(memory.rows(), progress);
  check.finish(header.digest);
  indexing.get();
  changes.apply(memory);
  return segment;
}

TableShape shape_of_files(const TableConfig& config) {
  if (config.is_tiered()) return shape_table(config, count_file_rows(config));
  const TableFiles files(config);
  return LoggedChanges(config, files).shape(files);
}

}  // namespace hotrow
