// Identifying a table by its content, and checking it against its bundle's manifest.
// bundle/integrity.py does the same in Python, and docs/formats.md defines the digest.
#pragma once

#include <atomic>
#include <future>
#include <optional>
#include <vector>

#include "core/base/file.h"

namespace hotrow {

// A digest covers the files in blocks of this size. A block of rows is rounded down to whole rows.
constexpr uint64_t kDigestBlockBytes = 256 << 10;

struct BlockChecksums {
  std::vector<uint32_t> crcs;  // The CRC-32 of each block, in order.
  uint64_t file_bytes;
};

uint64_t table_digest(const BlockChecksums& keys, const BlockChecksums& vectors);

// A checksum of the files' sizes and of 1 MB of each. Version 1 of the log knows only this.
HOTROW_API uint32_t sample_checksum(const std::string& folder);

// What a bundle's manifest says about one table. It is all empty for a table outside a bundle.
struct RecordedChecksums {
  std::optional<uint64_t> digest;  // From version 3 of the manifest.
  std::string keys_sha256, vectors_sha256;
};

// Looks for the bundle around `table_folder`, first as it is written and then with links resolved.
RecordedChecksums read_recorded_checksums(const std::string& table_folder);

// Checks a table's files while they load. A manifest without a digest has only SHA-256 sums, which
// cannot be computed in parallel, so a thread of their own starts on them at once.
class IntegrityCheck {
 public:
  IntegrityCheck(const RecordedChecksums& recorded, const InputFile& keys,
                 const InputFile& vectors);
  ~IntegrityCheck() { is_cancelled_ = true; }

  // Fails if the files differ from the manifest. `digest` is that of the bytes that were read.
  void finish(uint64_t digest);

 private:
  bool has_sha256(const InputFile& file, const std::string& expected) const;

  const std::optional<uint64_t> expected_digest_;
  const std::string folder_;
  std::atomic<bool> is_cancelled_{false};
  std::future<bool> sums_match_;  // Declared last, so that its thread ends before the rest goes.
};

}  // namespace hotrow
