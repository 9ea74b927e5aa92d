// From a table's folder to a filled segment.
#pragma once

#include <functional>

#include "core/base/file.h"
#include "core/table/table_memory.h"

namespace hotrow {

// Called on the loading thread with the bytes read so far and the bytes in all.
using Progress = std::function<void(uint64_t, uint64_t)>;

// A folder's `key` and `emb_vector`, checked against each other.
class TableFiles {
 public:
  explicit TableFiles(const TableConfig& config);

  uint64_t rows() const { return rows_; }
  // Keys from row `first` on, as many as there are up to `most`, as the index spells them.
  std::vector<int64_t> read_keys(uint64_t first, uint64_t most) const;
  // Calls visit(first row, keys) for all the keys, some at a time.
  void for_keys(const std::function<void(uint64_t, const std::vector<int64_t>&)>& visit) const;
  // Fills `rows` with all the rows, in their storage format.
  void load_rows(std::byte* rows, const Progress& progress) const;
  // Whether a table that no update has touched holds these very rows under these very keys.
  bool equals(const TableMemory& memory) const;

 private:
  void read_rows(uint64_t first, uint64_t count, std::byte* out) const;

  const TableConfig& config_;
  const InputFile keys_, vectors_;
  const uint64_t rows_;
};

// The table as its files and its update log have it, in a new segment that is not yet published.
// A tiered table starts empty.
std::unique_ptr<Segment> load_table(const TableConfig& config, const std::string& segment_name,
                                    const Progress& progress);

// Zero for a tiered table without files.
uint64_t count_file_rows(const TableConfig& config);
// With the keys that the log adds.
HOTROW_API uint64_t count_table_rows(const TableConfig& config);

}  // namespace hotrow
