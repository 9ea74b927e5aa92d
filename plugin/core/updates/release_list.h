// The reader of `releases/releases.json`, which lists the versions that change several of a
// bundle's tables, or its dense weights. plugin/updates/live_model.py writes it.
//
// Invariant: a release is in all of its tables' logs or in none, whenever its writer is killed.
//
// Why it holds: the writer first puts the weights on the disk, and appends each table's record with
// a zeroed header, which readers take for a torn write. It then renames a new list into place,
// which is the commit. The list holds the records' real headers, and a reader that finds a zeroed
// one looks for it there. Last, the writer copies the headers into the logs. If it does not live to
// do so, the next writer does before it changes anything else.
#pragma once

#include <cstdint>
#include <map>
#include <memory>
#include <string>
#include <vector>

#include "core/base/error.h"

namespace hotrow {

struct ReleasedTable {
  uint64_t version = 0, lineage = 0;
  std::string header;  // The bytes of the record's header, if the release changes the table.

  // The table's last version before the release.
  uint64_t previous_version() const { return version - !header.empty(); }
};

struct Release {
  uint64_t version = 0;
  double time = 0;
  std::string weights;  // Empty for those that the bundle was written with.
  std::map<std::string, ReleasedTable> tables;

  const ReleasedTable& table(const std::string& name) const;
};

struct ReleaseList {
  std::string bundle_id;
  std::vector<Release> releases;  // Oldest first, and never empty.

  // The last release that this version of the table comes after, or is a part of.
  uint64_t release_of(const std::string& table, uint64_t version) const;
};

// A table's real place. `bundle` is empty unless the folder is where a bundle keeps its tables.
struct HOTROW_API TablePlace {
  explicit TablePlace(const std::string& folder);
  std::string bundle, name;
};

class HOTROW_API ReleaseFile {
 public:
  explicit ReleaseFile(const std::string& bundle);

  // Returns null if there is no list. The file is parsed only if it has changed.
  std::shared_ptr<const ReleaseList> read();

 private:
  const std::string path_;
  std::string identity_;
  std::shared_ptr<const ReleaseList> list_;
};

// Converts a time as logs and lists write it, which is in UTC, to Unix time. Anything else gives 0.
double parse_time(const std::string& text);
double unix_time();

}  // namespace hotrow
