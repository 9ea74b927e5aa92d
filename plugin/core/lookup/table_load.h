// Loading a table: its files, with its update log replayed over them.
#pragma once

#include "core/table/table_files.h"

namespace hotrow {

// Returns a new segment that is not published yet. A tiered table starts empty, and its store
// checks its files.
std::unique_ptr<Segment> load_table(const TableConfig& config, const RecordedChecksums& recorded,
                                    const std::string& segment_name, const Progress& progress);

// Returns the shape that loading would give: the rows of the files, and the keys that the log adds.
HOTROW_API TableShape shape_of_files(const TableConfig& config);

}  // namespace hotrow
