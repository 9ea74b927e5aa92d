// The reader of `updates.log`, a table's write-ahead log (WAL). plugin/updates/writer.py writes it,
// and docs/formats.md has the format.
//
// Invariant: version N of a table is its files with the log's records up to N applied in order,
// and a version that was acknowledged is either read back exactly or reported as damaged.
//
// Why it holds: one writer at a time appends a record in three steps. It writes a zeroed header and
// the body, calls fsync, and then writes the real header, which commits the record. A crash can
// therefore leave only a header that is zeroed, wholly or at one end. Such a torn write was never
// acknowledged, and is ignored. Any other header or body that fails its checksum is damage, even
// in the last record. Creating, upgrading and compacting a log write a new file and rename it.
//
// A record that is part of a release is committed in another file instead; see release_list.h.
#pragma once

#include <functional>
#include <memory>
#include <optional>
#include <string>
#include <vector>

#include "core/base/file.h"
#include "core/updates/release_list.h"

namespace hotrow {

// Receives the position of an upserted key in its delta, and the key's float32 row.
using RowSink = std::function<void(uint64_t, const float*)>;

// Changes that take effect together. Deletions apply first, and a repeated key keeps its last row.
struct Delta {
  std::vector<int64_t> keys, deleted;
  // Passes every row to the sink, in order. If it throws, none of the rows may be used.
  std::function<void(const RowSink&)> read_rows;
};

struct RecordHeader {
  char magic[4];
  uint32_t crc;  // Covers the rest of the header.
  uint64_t version, upserts, deletes;
  uint32_t note_bytes;
  uint32_t keys_crc;  // Covers the note and both lists of keys.
  uint32_t rows_crc;
  uint32_t unused;
};

struct LogRecord : RecordHeader {
  uint64_t start, end;  // Offsets in the file.

  uint64_t note_offset() const { return start + sizeof(RecordHeader); }
  uint64_t keys_offset() const { return note_offset() + note_bytes; }
  uint64_t rows_offset() const { return keys_offset() + (upserts + deletes) * sizeof(int64_t); }
  // Whether compaction made this record from all the versions up to its own.
  bool is_compacted() const;
};

class HOTROW_API UpdateLog {
 public:
  // Returns null if the folder has no log. Fails if the log's rows have another width.
  static std::unique_ptr<UpdateLog> open(const std::string& folder, uint32_t width);

  // Returns the records that were committed since the last call. Their bodies are not checked yet.
  std::vector<LogRecord> read_new();
  // Fails if a committed record follows what looked like a torn write at the end.
  void check_tail() const;
  // Reads a record's keys as they were logged. The delta reads its rows through this object.
  Delta read(const LogRecord& record) const;
  // Fails unless the record's body matches its checksums.
  void check(const LogRecord& record) const;
  // The Unix time at which a record was logged.
  double time_of(const LogRecord& record) const;

  // The digest of the table files that the log belongs to. A version 1 log has none, and knows
  // its files only by their sample_checksum.
  std::optional<uint64_t> table_digest() const { return table_digest_; }
  bool is_for(uint64_t digest, uint32_t sample_checksum) const;
  void check_is_for(uint64_t digest, uint32_t sample_checksum) const;

  const InputFile& file() const { return file_; }
  uint64_t row_bytes() const { return width_ * sizeof(float); }
  // A random number that compaction keeps. Versions are comparable only within one lineage.
  uint64_t lineage() const { return lineage_; }
  // The offset at which the next record belongs.
  uint64_t end() const;

 private:
  UpdateLog(const std::string& folder, uint32_t width);
  uint64_t end_of(const LogRecord& record) const;
  std::optional<LogRecord> read_header(uint64_t offset, uint64_t file_bytes) const;
  std::optional<LogRecord> with_body(const RecordHeader& header, uint64_t offset,
                                     uint64_t file_bytes) const;
  std::optional<LogRecord> find_committed(uint64_t offset, uint64_t version, uint64_t file_bytes);
  void check_is_torn(uint64_t offset, uint64_t previous_version, uint64_t file_bytes) const;
  uint32_t checksum_range(uint64_t offset, uint64_t end) const;
  [[noreturn]] void fail_as_damaged(uint64_t offset) const;

  const InputFile file_;
  const uint32_t width_;
  const TablePlace place_;
  ReleaseFile releases_;
  uint64_t lineage_;
  std::optional<uint64_t> table_digest_;
  uint32_t sample_checksum_ = 0;
  LogRecord last_{};
};

}  // namespace hotrow
