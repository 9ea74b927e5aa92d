#include "core/config/narrow_file.h"

#include <cstring>
#include <filesystem>

namespace hotrow {
namespace {

namespace fs = std::filesystem;

constexpr const char* kNarrowName = "narrow_rows";
constexpr uint8_t kNarrowVersion = 1;

struct NarrowHeader {
  char magic[7];
  uint8_t version;
  char storage[4];
  uint32_t width;
};
static_assert(sizeof(NarrowHeader) == kNarrowHeaderBytes);

}  // namespace

std::string rows_path(const std::string& table_folder) {
  const std::string narrow = concat(table_folder, '/', kNarrowName);
  return identity_of(narrow).empty() ? table_folder + "/emb_vector" : narrow;
}

std::optional<RowFormat> read_narrow_format(const InputFile& rows) {
  const fs::path path = rows.path();
  if (path.filename() != kNarrowName) return std::nullopt;
  if (!identity_of(path.parent_path() / "emb_vector").empty()) {
    fail(path.parent_path().string(), ": found both emb_vector and ", kNarrowName,
         ", expected one of them; delete the one that is out of date");
  }
  NarrowHeader header{};
  if (rows.size() >= sizeof header) rows.read(0, sizeof header, &header);
  if (std::memcmp(header.magic, "HOTROWN", sizeof header.magic) == 0) {
    if (header.version > kNarrowVersion) {
      fail(rows.path(), ": found format version ", int{header.version}, ", expected at most ",
           int{kNarrowVersion}, "; upgrade hotrow");
    }
    for (size_t i = 1; i < std::size(kStorageNames); ++i) {
      if (std::memcmp(header.storage, kStorageNames[i], sizeof header.storage) == 0 &&
          header.version > 0 && header.width >= 1 && header.width <= kMaxWidth) {
        return RowFormat{static_cast<Storage>(i), header.width};
      }
    }
  }
  fail(rows.path(), ": its header is damaged, or hotrow did not write it");
}

std::optional<Storage> find_narrow_storage(const std::string& table_folder) {
  const std::string path = concat(table_folder, '/', kNarrowName);
  if (identity_of(path).empty()) return std::nullopt;
  try {
    return read_narrow_format(InputFile(path))->storage;
  } catch (const Error&) {
    return std::nullopt;
  }
}

}  // namespace hotrow
