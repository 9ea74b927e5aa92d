#include "core/updates/update_log.h"

#include <algorithm>
#include <cstring>

#include "core/base/checksum.h"

namespace hotrow {
namespace {

constexpr const char* kFileName = "/updates.log";
constexpr std::string_view kMagic = "HOTROWU", kRecordMagic = "DLTA";
constexpr uint8_t kFormatVersion = 1;
// Records start on these boundaries.
constexpr uint64_t kAlignment = 8;
// Small enough to stay in the core's own cache between reading, checking and converting.
constexpr uint64_t kChunkBytes = 256 << 10;

struct FileHeader {
  char magic[7];
  uint8_t format_version;
  uint32_t width, fingerprint;
  uint64_t lineage;
  uint32_t unused;
  uint32_t crc;  // Of all that precedes it.
};
static_assert(sizeof(FileHeader) == 32 && sizeof(RecordHeader) == 48);

bool same_header(const RecordHeader& a, const RecordHeader& b) {
  return std::memcmp(&a, &b, sizeof a) == 0;
}

}  // namespace

uint32_t fingerprint_files(const std::string& folder) {
  constexpr uint64_t kSamples = 256, kSampleBytes = 4096;
  uint32_t crc = 0;
  for (const char* name : {"/key", "/emb_vector"}) {
    if (identity_of(folder + name).empty()) continue;
    const InputFile file(folder + name);
    const uint64_t size = file.size(), step = std::max(kSampleBytes, size / kSamples);
    crc = crc32c(&size, sizeof size, crc);
    char sample[kSampleBytes];
    for (uint64_t at = 0; at < size; at += step) {
      const uint64_t bytes = std::min(kSampleBytes, size - at);
      file.read(at, bytes, sample);
      crc = crc32c(sample, bytes, crc);
    }
  }
  return crc;
}

std::unique_ptr<UpdateLog> UpdateLog::open(const std::string& folder, uint32_t width) {
  if (identity_of(folder + kFileName).empty()) return nullptr;
  return std::unique_ptr<UpdateLog>(new UpdateLog(folder, width));
}

UpdateLog::UpdateLog(const std::string& folder, uint32_t width)
    : file_(folder + kFileName), width_(width) {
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
  if (header.fingerprint != fingerprint_files(folder)) {
    fail(file_.path(), ": these updates are for other `key` and `emb_vector` files than the ones ",
         "beside them. Restore those files, or delete the log to serve the new ones as they are");
  }
  lineage_ = header.lineage;
}

void UpdateLog::fail_as_damaged(uint64_t offset) const {
  fail(file_.path(), ": damaged at byte ", offset,
       ", where a checksum does not match. Restore the ", "file, or ",
       offset > 0 ? "truncate it there to keep the earlier versions" : "delete it");
}

uint64_t UpdateLog::end() const { return last_.end > 0 ? last_.end : sizeof(FileHeader); }

bool UpdateLog::read_header(uint64_t offset, uint64_t file_bytes, LogRecord& record) const {
  if (offset + sizeof(RecordHeader) > file_bytes) return false;
  RecordHeader& header = record;
  file_.read(offset, sizeof header, &header);
  if (std::string_view(header.magic, kRecordMagic.size()) != kRecordMagic ||
      header.crc != crc32c(&header.version, sizeof header - offsetof(RecordHeader, version)) ||
      header.upserts > file_bytes || header.deletes > file_bytes) {
    return false;
  }
  record.start = offset;
  record.end = record.rows_offset() + header.upserts * width_ * sizeof(float);
  record.end += -record.end % kAlignment;
  return record.end <= file_bytes;
}

std::vector<LogRecord> UpdateLog::read_new(bool trusts) {
  const uint64_t file_bytes = file_.current_size();
  LogRecord record;
  if (last_.end > 0 &&
      !(read_header(last_.start, file_bytes, record) && same_header(record, last_))) {
    fail(file_.path(), ": version ", last_.version, " has been cut off or overwritten");
  }
  std::vector<LogRecord> records;
  for (uint64_t at = end(); read_header(at, file_bytes, record); at = record.end) {
    records.push_back(record);
  }
  // Only the last record can be torn. Any other that fails its checksum when read is damage.
  if (!records.empty() &&
      (same_header(records.back(), torn_) || !(trusts || is_intact(records.back())))) {
    torn_ = records.back();
    records.pop_back();
  }
  if (!records.empty()) last_ = records.back();
  return records;
}

void UpdateLog::check_tail() const {
  const uint64_t file_bytes = file_.current_size();
  std::string chunk;
  LogRecord record;
  for (uint64_t first = end() + kAlignment; first < file_bytes; first += kChunkBytes) {
    chunk.resize(std::min(kChunkBytes, file_bytes - first));
    file_.read(first, chunk.size(), chunk.data());
    for (size_t at = 0; (at = chunk.find(kRecordMagic, at)) != std::string::npos; ++at) {
      if (!read_header(first + at, file_bytes, record)) continue;
      // A writer may have finished the next record, and more, since we last looked.
      if (read_header(end(), file_.current_size(), record) && is_intact(record)) return;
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
    const uint64_t row_bytes = width_ * sizeof(float), chunk_rows = kChunkBytes / row_bytes;
    std::vector<float> values(std::min(chunk_rows, record.upserts) * width_);
    uint32_t crc = 0;
    for (uint64_t first = 0; first < record.upserts; first += chunk_rows) {
      const uint64_t count = std::min(chunk_rows, record.upserts - first);
      file_.read(record.rows_offset() + first * row_bytes, count * row_bytes, values.data());
      crc = crc32c(values.data(), count * row_bytes, crc);
      for (uint64_t i = 0; i < count; ++i) sink(first + i, &values[i * width_]);
    }
    if (crc != record.rows_crc) fail_as_damaged(record.start);
  };
  return delta;
}

void UpdateLog::check(const LogRecord& record) const {
  if (!is_intact(record)) fail_as_damaged(record.start);
}

bool UpdateLog::is_intact(const LogRecord& record) const {
  const auto crc_of = [&](uint64_t offset, uint64_t end) {
    std::vector<char> chunk(std::min(kChunkBytes, end - offset));
    uint32_t crc = 0;
    for (; offset < end; offset += chunk.size()) {
      const uint64_t bytes = std::min<uint64_t>(chunk.size(), end - offset);
      file_.read(offset, bytes, chunk.data());
      crc = crc32c(chunk.data(), bytes, crc);
    }
    return crc;
  };
  const uint64_t rows = record.rows_offset();
  return crc_of(record.note_offset(), rows) == record.keys_crc &&
         crc_of(rows, rows + record.upserts * width_ * sizeof(float)) == record.rows_crc;
}

}  // namespace hotrow
