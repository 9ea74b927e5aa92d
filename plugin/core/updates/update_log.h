// Reads a table's `updates.log`. plugin/updates/log.py writes it; docs/updates.md has the format.
#pragma once

#include <functional>
#include <memory>
#include <string>
#include <vector>

#include "core/base/file.h"

namespace hotrow {

// Takes the number of an upserted key and its float32 values.
using RowSink = std::function<void(uint64_t, const float*)>;

// Changes that take effect together. A repeated key keeps its last row, and deletions come first.
struct Delta {
  std::vector<int64_t> keys, deleted;
  // Hands over every row in order. If it throws, they must not be used.
  std::function<void(const RowSink&)> read_rows;
};

struct RecordHeader {
  char magic[4];
  uint32_t crc;  // Of the rest of the header.
  uint64_t version, upserts, deletes;
  uint32_t note_bytes;
  uint32_t keys_crc;  // Of the note and both lists of keys.
  uint32_t rows_crc;
  uint32_t unused;
};

struct LogRecord : RecordHeader {
  uint64_t start, end;

  uint64_t note_offset() const { return start + sizeof(RecordHeader); }
  uint64_t keys_offset() const { return note_offset() + note_bytes; }
  uint64_t rows_offset() const { return keys_offset() + (upserts + deletes) * sizeof(int64_t); }
};

class HOTROW_API UpdateLog {
 public:
  // Null if the folder has no log. Fails if the log is for other files or another width.
  static std::unique_ptr<UpdateLog> open(const std::string& folder, uint32_t width);

  // The whole records that have been added since the last call. A torn one at the end is left out,
  // unless the caller `trusts` its header: to save a pass, if it checks the record as it reads it.
  std::vector<LogRecord> read_new(bool trusts = false);
  // Fails if whole records lie beyond the last one read: what looked like a torn tail is damage.
  void check_tail() const;
  // Keys as they were logged. The delta reads from this object.
  Delta read(const LogRecord& record) const;
  // Fails unless the record's keys and rows match their checksums.
  void check(const LogRecord& record) const;

  const InputFile& file() const { return file_; }
  // Random, and kept by compaction: versions are comparable only within one lineage.
  uint64_t lineage() const { return lineage_; }
  // Where the next record belongs.
  uint64_t end() const;

 private:
  UpdateLog(const std::string& folder, uint32_t width);
  bool read_header(uint64_t offset, uint64_t file_bytes, LogRecord& record) const;
  bool is_intact(const LogRecord& record) const;
  [[noreturn]] void fail_as_damaged(uint64_t offset) const;

  const InputFile file_;
  const uint32_t width_;
  uint64_t lineage_;
  LogRecord last_{}, torn_{};
};

// Ties a log to the table files that it changes: a checksum of their sizes and of samples of them.
HOTROW_API uint32_t fingerprint_files(const std::string& folder);

}  // namespace hotrow
