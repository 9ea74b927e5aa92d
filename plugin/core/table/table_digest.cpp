#include "core/table/table_digest.h"

#include <algorithm>
#include <cstdlib>
#include <filesystem>

#include "core/base/checksum.h"
#include "core/base/json_field.h"
#include "core/base/sha256.h"
#include "core/config/narrow_file.h"

namespace hotrow {
namespace {

namespace fs = std::filesystem;

uint64_t parse_digest(const std::string& hexadecimal) {
  return std::strtoull(hexadecimal.substr(0, 16).c_str(), nullptr, 16);
}

bool is_in_bundle(const fs::path& table_folder) {
  const fs::path tables = table_folder.parent_path(), bundle = tables.parent_path();
  std::error_code ignored;
  return tables.filename() == "tables" && fs::is_regular_file(bundle / "manifest.json", ignored) &&
         fs::is_regular_file(bundle / "hps.json", ignored);
}

RecordedChecksums read_manifest(const fs::path& table_folder) {
  const std::string path = table_folder.parent_path().parent_path() / "manifest.json";
  const std::string table = table_folder.filename();
  const Json json = read_json(path);
  const Field root(json, path + ":");
  const auto entry = [&](const char* section, const std::string& key) -> std::string {
    const auto entries = root.optional(section);
    const auto field = entries ? entries->optional(key.c_str()) : std::nullopt;
    return field ? field->text() : "";
  };
  RecordedChecksums recorded;
  const std::string digest = entry("table_digests", table);
  if (!digest.empty()) recorded.digest = parse_digest(digest);
  recorded.keys_sha256 = entry("checksums", "tables/" + table + "/key");
  recorded.vectors_sha256 = entry("checksums", "tables/" + table + "/emb_vector");
  return recorded;
}

}  // namespace

uint64_t table_digest(const BlockChecksums& keys, const BlockChecksums& vectors) {
  Sha256 hash;
  for (const BlockChecksums* file : {&keys, &vectors}) {
    hash.add(file->crcs.data(), file->crcs.size() * sizeof(uint32_t));
    hash.add(&file->file_bytes, sizeof file->file_bytes);
  }
  return parse_digest(hash.finish());
}

uint32_t sample_checksum(const std::string& folder) {
  constexpr uint64_t kSamples = 256, kSampleBytes = 4096;
  uint32_t crc = 0;
  for (const std::string& path : {folder + "/key", rows_path(folder)}) {
    if (identity_of(path).empty()) continue;
    const InputFile file(path);
    const uint64_t size = file.size(), step = std::max(kSampleBytes, size / kSamples);
    crc = crc32c(&size, sizeof size, crc);
    char sample[kSampleBytes];
    for (uint64_t offset = 0; offset < size; offset += step) {
      const uint64_t bytes = std::min(kSampleBytes, size - offset);
      file.read(offset, bytes, sample);
      crc = crc32c(sample, bytes, crc);
    }
  }
  return crc;
}

RecordedChecksums read_recorded_checksums(const std::string& table_folder) {
  std::error_code ignored;
  const fs::path as_written = (fs::path(table_folder) / "").lexically_normal().parent_path();
  for (const fs::path& folder : {as_written, fs::weakly_canonical(table_folder, ignored)}) {
    if (is_in_bundle(folder)) return read_manifest(folder);
  }
  return {};
}

IntegrityCheck::IntegrityCheck(const RecordedChecksums& recorded, const InputFile& keys,
                               const InputFile& vectors)
    : expected_digest_(recorded.digest), folder_(fs::path(keys.path()).parent_path()) {
  if (recorded.digest || recorded.vectors_sha256.empty()) return;
  sums_match_ = std::async(std::launch::async, [this, recorded, &keys, &vectors] {
    return has_sha256(keys, recorded.keys_sha256) && has_sha256(vectors, recorded.vectors_sha256);
  });
}

bool IntegrityCheck::has_sha256(const InputFile& file, const std::string& expected) const {
  Sha256 hash;
  std::vector<char> block(kDigestBlockBytes);
  for (uint64_t offset = 0; offset < file.size() && !is_cancelled_; offset += block.size()) {
    const uint64_t bytes = std::min(kDigestBlockBytes, file.size() - offset);
    file.read(offset, bytes, block.data());
    hash.add(block.data(), bytes);
  }
  return hash.finish() == expected;
}

void IntegrityCheck::finish(uint64_t digest) {
  const bool is_intact =
      sums_match_.valid() ? sums_match_.get() : expected_digest_.value_or(digest) == digest;
  if (!is_intact) {
    fail(folder_, ": the table's files have changed since the bundle was written, and no longer ",
         "match the checksums in manifest.json. Restore them, or write the bundle again");
  }
}

}  // namespace hotrow
