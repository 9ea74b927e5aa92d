// Which file holds a table's rows: HPS's `emb_vector`, or `narrow_rows`, which is a header and then
// rows in their in-memory layout. bundle/table_files.py writes both.
#pragma once

#include <optional>
#include <string>

#include "core/base/file.h"
#include "core/config/row_format.h"

namespace hotrow {

constexpr uint64_t kNarrowHeaderBytes = 16;

// Returns the path of the folder's `narrow_rows` if there is one, and otherwise of `emb_vector`.
std::string rows_path(const std::string& table_folder);

// Returns the format that the header of a `narrow_rows` file gives, or nothing for `emb_vector`.
std::optional<RowFormat> read_narrow_format(const InputFile& rows);

// Returns nothing if the folder has no readable `narrow_rows`. Loading it reports what is wrong.
std::optional<Storage> find_narrow_storage(const std::string& table_folder);

}  // namespace hotrow
