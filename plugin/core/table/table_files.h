// Reading a table's files: `key`, and `emb_vector` or `narrow_rows`.
#pragma once

#include <functional>

#include "core/base/file.h"
#include "core/table/table_digest.h"
#include "core/table/table_memory.h"

namespace hotrow {

// Called on the loading thread with the bytes read so far and the total.
using Progress = std::function<void(uint64_t, uint64_t)>;

class TableFiles {
 public:
  // Fails unless the sizes of the two files agree with each other and with the table's width.
  explicit TableFiles(const TableConfig& config);

  uint64_t rows() const { return rows_; }
  // Returns up to `most` keys from row `first` on, each converted by index_key.
  std::vector<int64_t> read_keys(uint64_t first, uint64_t most) const;
  // Calls visit(keys) for each batch of keys, in the file's order.
  void for_keys(const std::function<void(const std::vector<int64_t>&)>& visit) const;

  // Copies every row to `out` in the table's storage format, and returns the digest of the files.
  // With a null `out` it only computes the digest.
  uint64_t load_rows(std::byte* out, const Progress& progress) const;
  IntegrityCheck start_check(const RecordedChecksums& recorded) const {
    return IntegrityCheck(recorded, keys_, vectors_);
  }

 private:
  uint32_t load_block(uint64_t first, uint64_t count, std::byte* out,
                      std::vector<std::byte>& buffer) const;
  BlockChecksums checksum_keys() const;

  const TableConfig& config_;
  const InputFile keys_, vectors_;
  const RowFormat file_format_;
  const uint64_t header_bytes_, rows_;
};

// Returns zero for a tiered table that has no files.
uint64_t count_file_rows(const TableConfig& config);

}  // namespace hotrow
