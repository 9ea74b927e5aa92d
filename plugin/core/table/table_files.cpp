#include "core/table/table_files.h"

#include "core/base/checksum.h"
#include "core/base/parallel.h"
#include "core/config/narrow_file.h"

namespace hotrow {
namespace {

// The files are read one digest block at a time. A block stays in the core's cache between being
// read and being checksummed. Larger buffers would also make a server grow with its reloads,
// because malloc keeps what each helper thread frees.
constexpr uint64_t kBlocksPerTask = 32;

uint64_t divide_up(uint64_t amount, uint64_t size) { return (amount + size - 1) / size; }

const std::string& downloaded_folder(const TableConfig& config) {
  if (!config.url.empty() && identity_of(config.folder + "/key").empty()) {
    fail(config.url, " has not been downloaded to ", config.folder, "; run: hotrow config fetch ",
         config.path);
  }
  return config.folder;
}

RowFormat format_of(const InputFile& vectors, uint32_t width) {
  const RowFormat format = read_narrow_format(vectors).value_or(RowFormat{Storage::kFp32, width});
  if (format.width != width) {
    fail(vectors.path(), ": found rows of ", format.width, " values, expected ", width,
         " as in embedding_vecsize_per_table");
  }
  return format;
}

uint64_t count_rows(const InputFile& keys, const InputFile& vectors, RowFormat format,
                    uint64_t header_bytes) {
  if (keys.size() == 0 || keys.size() % sizeof(int64_t) != 0) {
    fail(keys.path(), ": found ", keys.size(),
         " bytes, expected a positive multiple of 8 (int64 keys); the file is truncated or empty");
  }
  const uint64_t rows = keys.size() / sizeof(int64_t);
  if (rows > kMaxRows) fail(keys.path(), ": found ", rows, " keys, expected at most ", kMaxRows);
  const uint64_t expected = header_bytes + rows * format.bytes();
  if (vectors.size() != expected) {
    const bool is_narrow = format.storage != Storage::kFp32;
    fail(vectors.path(), ": found ", vectors.size(), " bytes, expected ", expected, " (", rows,
         " keys x ", format.width, ' ',
         is_narrow ? kStorageNames[static_cast<int>(format.storage)] : "float32",
         "); a file is truncated", is_narrow ? "" : " or embedding_vecsize_per_table is wrong");
  }
  return rows;
}

}  // namespace

TableFiles::TableFiles(const TableConfig& config)
    : config_(config),
      keys_(downloaded_folder(config) + "/key"),
      vectors_(rows_path(config.folder)),
      file_format_(format_of(vectors_, config.format.width)),
      header_bytes_(file_format_.storage == Storage::kFp32 ? 0 : kNarrowHeaderBytes),
      rows_(count_rows(keys_, vectors_, file_format_, header_bytes_)) {}

std::vector<int64_t> TableFiles::read_keys(uint64_t first, uint64_t most) const {
  std::vector<int64_t> keys(std::min(most, rows_ - first));
  keys_.read(first * sizeof(int64_t), keys.size() * sizeof(int64_t), keys.data());
  for (uint64_t i = 0; config_.keys_are_32_bit && i < keys.size(); ++i) {
    if (!fits_32_bits(keys[i])) {
      fail(keys_.path(), ": found key ", keys[i], " in row ", first + i,
           ", expected 32-bit keys because supportlonglong is false");
    }
    keys[i] = signed_key32(keys[i]);
  }
  return keys;
}

void TableFiles::for_keys(const std::function<void(const std::vector<int64_t>&)>& visit) const {
  constexpr uint64_t kStep = kDigestBlockBytes / sizeof(int64_t);
  for (uint64_t first = 0; first < rows_; first += kStep) visit(read_keys(first, kStep));
}

// Returns the block's CRC-32. Rows in the table's own format are read straight into their place.
uint32_t TableFiles::load_block(uint64_t first, uint64_t count, std::byte* out,
                                std::vector<std::byte>& buffer) const {
  const RowFormat format = config_.format;
  const uint64_t file_row_bytes = file_format_.bytes(), bytes = count * file_row_bytes;
  const uint64_t offset = header_bytes_ + first * file_row_bytes;
  if (out && format.storage == file_format_.storage) {
    vectors_.read(offset, bytes, out + first * file_row_bytes);
    return crc32(out + first * file_row_bytes, bytes);
  }
  buffer.resize(bytes);
  vectors_.read(offset, bytes, buffer.data());
  std::vector<float> decoded(file_format_.storage == Storage::kFp32 ? 0 : format.width);
  for (uint64_t i = 0; out && i < count; ++i) {
    const std::byte* row = &buffer[i * file_row_bytes];
    if (!decoded.empty()) decode_row(file_format_, row, decoded.data());
    const float* values = decoded.empty() ? reinterpret_cast<const float*>(row) : decoded.data();
    if (!encode_row(format, values, out + (first + i) * format.bytes())) {
      fail_to_encode(format, concat(vectors_.path(), ": row ", first + i));
    }
  }
  return crc32(buffer.data(), bytes);
}

BlockChecksums TableFiles::checksum_keys() const {
  BlockChecksums checksums{{}, keys_.size()};
  std::vector<char> block(std::min(kDigestBlockBytes, keys_.size()));
  for (uint64_t offset = 0; offset < keys_.size(); offset += kDigestBlockBytes) {
    const uint64_t bytes = std::min(kDigestBlockBytes, keys_.size() - offset);
    keys_.read(offset, bytes, block.data());
    checksums.crcs.push_back(crc32(block.data(), bytes));
  }
  return checksums;
}

uint64_t TableFiles::load_rows(std::byte* out, const Progress& progress) const {
  const uint64_t file_row_bytes = file_format_.bytes();
  const uint64_t block_rows = kDigestBlockBytes / file_row_bytes;
  const uint64_t blocks = divide_up(rows_, block_rows);
  BlockChecksums checksums{std::vector<uint32_t>(blocks), vectors_.size()};
  std::atomic<uint64_t> bytes_done{0};
  parallel_for(divide_up(blocks, kBlocksPerTask), [&](uint64_t task, bool on_caller) {
    std::vector<std::byte> buffer;
    const uint64_t end = std::min(blocks, (task + 1) * kBlocksPerTask);
    for (uint64_t block = task * kBlocksPerTask; block < end; ++block) {
      const uint64_t first = block * block_rows, count = std::min(block_rows, rows_ - first);
      checksums.crcs[block] = load_block(first, count, out, buffer);
      bytes_done += count * file_row_bytes;
    }
    if (on_caller && progress) progress(bytes_done, vectors_.size());
  });
  if (progress) progress(vectors_.size(), vectors_.size());
  if (header_bytes_ > 0) {  // The header counts as the first block.
    char header[kNarrowHeaderBytes];
    vectors_.read(0, sizeof header, header);
    checksums.crcs.insert(checksums.crcs.begin(), crc32(header, sizeof header));
  }
  return table_digest(checksum_keys(), checksums);
}

uint64_t count_file_rows(const TableConfig& config) {
  if (config.is_tiered() && identity_of(config.folder + "/key").empty()) return 0;
  return TableFiles(config).rows();
}

}  // namespace hotrow
