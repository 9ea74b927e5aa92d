#include "core/updates/update_log.h"

#include <algorithm>
#include <cstring>

#include "core/base/checksum.h"

namespace hotrow {
namespace {

constexpr const char* kLogFileName = "/updates.log";
constexpr std::string_view kMagic = "HOTROWU", kRecordMagic = "DLTA", kNoteStart = "{\"time\":";
constexpr uint8_t kFormatVersion = 2;
// Records start at multiples of this.
constexpr uint64_t kAlignment = 8;
// Small enough to stay in the core's cache while it is read, checked and converted.
constexpr uint64_t kChunkBytes = 256 << 10;
// A follower's status has room for 34 bits of a version.
constexpr uint64_t kVersionLimit = uint64_t{1} << 34;

struct FileHeader {
  char magic[7];
  uint8_t format_version;
  uint32_t width;
  uint32_t digest_low;  // In version 1, the table's sample_checksum.
  uint64_t lineage;
  uint32_t digest_high;  // In version 1, zero.
  uint32_t crc;          // Covers everything before it.
};
static_assert(sizeof(FileHeader) == 32 && sizeof(RecordHeader) == 48);

bool same_header(const RecordHeader& a, const RecordHeader& b) {
  return std::memcmp(&a, &b, sizeof a) == 0;
}

bool has_magic(const RecordHeader& header) {
  return std::string_view(header.magic, kRecordMagic.size()) == kRecordMagic;
}

bool is_valid(const RecordHeader& header) {
  return has_magic(header) &&
         header.crc == crc32c(&header.version, sizeof header - offsetof(RecordHeader, version));
}

bool is_zero(const RecordHeader& header, size_t first, size_t end) {
  const auto* bytes = reinterpret_cast<const char*>(&header);
  return std::all_of(bytes + first, bytes + end, [](char byte) { return byte == 0; });
}

}  // namespace

bool LogRecord::is_compacted() const { return start == sizeof(FileHeader) && version > 1; }

std::unique_ptr<UpdateLog> UpdateLog::open(const std::string& folder, uint32_t width) {
  if (identity_of(folder + kLogFileName).empty()) return nullptr;
  return std::unique_ptr<UpdateLog>(new UpdateLog(folder, width));
}

UpdateLog::UpdateLog(const std::string& folder, uint32_t width)
    : file_(folder + kLogFileName), width_(width), place_(folder), releases_(place_.bundle) {
  FileHeader header{};
  file_.read(0, std::min<uint64_t>(sizeof header, file_.size()), &header);
  if (std::string_view(header.magic, kMagic.size()) == kMagic &&
      header.format_version > kFormatVersion) {
    fail(file_.path(), ": found format version ", int{header.format_version}, ", expected at most ",
         int{kFormatVersion}, "; upgrade hotrow");
  }
  if (header.crc != crc32c(&header, offsetof(FileHeader, crc))) fail_as_damaged(0);
  if (header.width != width) {
    fail(file_.path(), ": found rows of width ", header.width, ", expected ", width);
  }
  lineage_ = header.lineage;
  if (header.format_version == 1) {
    sample_checksum_ = header.digest_low;
  } else {
    table_digest_ = (uint64_t{header.digest_high} << 32) | header.digest_low;
  }
}

bool UpdateLog::is_for(uint64_t digest, uint32_t sample_checksum) const {
  return table_digest_ ? *table_digest_ == digest : sample_checksum_ == sample_checksum;
}

void UpdateLog::check_is_for(uint64_t digest, uint32_t sample_checksum) const {
  if (is_for(digest, sample_checksum)) return;
  fail(file_.path(), ": these updates are for other table files than the ones ",
       "beside them. Restore those files, or delete the log to serve the new ones as they are");
}

void UpdateLog::fail_as_damaged(uint64_t offset) const {
  const char* remedy = offset > sizeof(FileHeader)
                           ? "truncate it there to keep only the earlier versions"
                           : "delete it to give up all of its updates";
  fail(file_.path(), ": damaged at byte ", offset,
       ", where the data do not match their checksum. Restore the file, or ", remedy);
}

uint64_t UpdateLog::end() const { return last_.end > 0 ? last_.end : sizeof(FileHeader); }

uint64_t UpdateLog::end_of(const LogRecord& record) const {
  const uint64_t unpadded = record.rows_offset() + record.upserts * row_bytes();
  return (unpadded + kAlignment - 1) / kAlignment * kAlignment;
}

// Returns nothing unless there is a valid header at `offset`, with a whole body after it.
std::optional<LogRecord> UpdateLog::read_header(uint64_t offset, uint64_t file_bytes) const {
  if (offset + sizeof(RecordHeader) > file_bytes) return std::nullopt;
  RecordHeader header;
  file_.read(offset, sizeof header, &header);
  return with_body(header, offset, file_bytes);
}

std::optional<LogRecord> UpdateLog::with_body(const RecordHeader& header, uint64_t offset,
                                              uint64_t file_bytes) const {
  if (!is_valid(header) || header.upserts > file_bytes || header.deletes > file_bytes) {
    return std::nullopt;
  }
  LogRecord record{header, offset, 0};
  record.end = end_of(record);
  if (record.end > file_bytes) return std::nullopt;
  return record;
}

// Like read_header, but the header may also be in the bundle's latest release, as `version`.
std::optional<LogRecord> UpdateLog::find_committed(uint64_t offset, uint64_t version,
                                                   uint64_t file_bytes) {
  if (offset + sizeof(RecordHeader) > file_bytes) return std::nullopt;
  if (const auto record = read_header(offset, file_bytes)) return record;
  const auto list = releases_.read();
  if (!list) return std::nullopt;
  const ReleasedTable& table = list->releases.back().table(place_.name);
  if (table.header.empty() || table.lineage != lineage_ || table.version != version) {
    // A later release may have taken its place, but only after the header was put in the log.
    return read_header(offset, file_bytes);
  }
  RecordHeader header;
  std::memcpy(&header, table.header.data(), sizeof header);
  return with_body(header, offset, file_bytes);
}

// Fails if the bytes at `offset`, which are no whole record, are a committed record with damage.
void UpdateLog::check_is_torn(uint64_t offset, uint64_t previous_version,
                              uint64_t file_bytes) const {
  if (offset + sizeof(RecordHeader) + kNoteStart.size() > file_bytes) return;
  LogRecord record{};
  RecordHeader& header = record;
  record.start = offset;
  file_.read(offset, sizeof header, &header);
  if (is_valid(header)) {
    // The body is incomplete, as in a copy that was made during an append. A compacted record is
    // never appended, though, and it holds the whole history.
    if (record.is_compacted()) fail_as_damaged(offset);
    return;
  }
  // Sectors are written whole, so a torn header is zeroed from one end to a multiple of 8 bytes.
  if (is_zero(header, 0, offsetof(RecordHeader, version))) return;
  if (is_zero(header, offsetof(RecordHeader, note_bytes), sizeof header)) return;
  const bool has_true_counts =
      header.upserts > 0 && header.upserts < file_bytes && end_of(record) == file_bytes;
  if (has_true_counts && is_zero(header, offsetof(RecordHeader, rows_crc), sizeof header)) return;

  std::string note_start(kNoteStart.size(), '\0');
  file_.read(record.note_offset(), note_start.size(), note_start.data());
  const bool was_a_record =
      note_start == kNoteStart || (has_magic(header) && header.version == previous_version + 1);
  // If the header reads differently a second time, a writer is committing it just now.
  RecordHeader again;
  file_.read(offset, sizeof again, &again);
  if (was_a_record && same_header(header, again)) fail_as_damaged(offset);
}

std::vector<LogRecord> UpdateLog::read_new() {
  const uint64_t file_bytes = file_.current_size();
  if (last_.end > 0) {
    const std::optional<LogRecord> known = find_committed(last_.start, last_.version, file_bytes);
    if (!known || !same_header(*known, last_)) {
      fail(file_.path(), ": version ", last_.version, " has been cut off or overwritten");
    }
  }
  std::vector<LogRecord> records;
  uint64_t offset = end(), version = last_.version;
  while (const std::optional<LogRecord> record = find_committed(offset, version + 1, file_bytes)) {
    if (record->version <= version || record->version >= kVersionLimit) {
      fail(file_.path(), ": byte ", offset, ": found version ", record->version,
           ", expected one soon after ", version);
    }
    records.push_back(*record);
    offset = record->end;
    version = record->version;
  }
  check_is_torn(offset, version, file_bytes);
  if (!records.empty()) last_ = records.back();
  return records;
}

void UpdateLog::check_tail() const {
  const uint64_t file_bytes = file_.current_size();
  std::string chunk;
  for (uint64_t first = end() + kAlignment; first < file_bytes; first += kChunkBytes) {
    chunk.resize(std::min(kChunkBytes, file_bytes - first));
    file_.read(first, chunk.size(), chunk.data());
    for (size_t at = chunk.find(kRecordMagic); at != std::string::npos;
         at = chunk.find(kRecordMagic, at + 1)) {
      if (!read_header(first + at, file_bytes)) continue;
      // A writer may have committed the next record, and more, since we last looked.
      if (read_header(end(), file_.current_size())) return;
      fail_as_damaged(end());
    }
  }
}

Delta UpdateLog::read(const LogRecord& record) const {
  std::string note(record.note_bytes, '\0');
  Delta delta{std::vector<int64_t>(record.upserts), std::vector<int64_t>(record.deletes), {}};
  uint64_t offset = record.note_offset();
  uint32_t crc = 0;
  const auto read_part = [&](auto& part) {
    const uint64_t bytes = part.size() * sizeof part[0];
    file_.read(offset, bytes, part.data());
    crc = crc32c(part.data(), bytes, crc);
    offset += bytes;
  };
  read_part(note);
  read_part(delta.keys);
  read_part(delta.deleted);
  if (crc != record.keys_crc) fail_as_damaged(record.start);

  delta.read_rows = [this, record](const RowSink& sink) {
    const uint64_t chunk_rows = kChunkBytes / row_bytes();
    std::vector<float> values(std::min(chunk_rows, record.upserts) * width_);
    uint32_t crc = 0;
    for (uint64_t first = 0; first < record.upserts; first += chunk_rows) {
      const uint64_t count = std::min(chunk_rows, record.upserts - first);
      file_.read(record.rows_offset() + first * row_bytes(), count * row_bytes(), values.data());
      crc = crc32c(values.data(), count * row_bytes(), crc);
      for (uint64_t i = 0; i < count; ++i) sink(first + i, &values[i * width_]);
    }
    if (crc != record.rows_crc) fail_as_damaged(record.start);
  };
  return delta;
}

double UpdateLog::time_of(const LogRecord& record) const {
  constexpr uint32_t kEnoughBytes = 40;
  std::string start(std::min(record.note_bytes, kEnoughBytes), '\0');
  file_.read(record.note_offset(), start.size(), start.data());
  return parse_time(start.substr(start.find('"', kNoteStart.size()) + 1));
}

uint32_t UpdateLog::checksum_range(uint64_t offset, uint64_t end) const {
  std::vector<char> chunk(std::min(kChunkBytes, end - offset));
  uint32_t crc = 0;
  for (; offset < end; offset += chunk.size()) {
    const uint64_t bytes = std::min<uint64_t>(chunk.size(), end - offset);
    file_.read(offset, bytes, chunk.data());
    crc = crc32c(chunk.data(), bytes, crc);
  }
  return crc;
}

void UpdateLog::check(const LogRecord& record) const {
  const uint64_t rows = record.rows_offset();
  if (checksum_range(record.note_offset(), rows) != record.keys_crc ||
      checksum_range(rows, rows + record.upserts * row_bytes()) != record.rows_crc) {
    fail_as_damaged(record.start);
  }
}

}  // namespace hotrow
