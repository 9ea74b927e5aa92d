#include "core/table/table_files.h"

#include <cstring>

#include "core/base/parallel.h"

namespace hotrow {
namespace {

constexpr uint64_t kChunkBytes = 8 << 20;
// A buffer of this size stays in the core's own cache between reading and use. And malloc keeps
// what each helper thread frees, so larger ones would make a server grow with its reloads.
constexpr uint64_t kBatchBytes = 256 << 10;

const std::string& downloaded_folder(const TableConfig& config) {
  if (!config.url.empty() && identity_of(config.folder + "/key").empty()) {
    fail(config.url, " has not been downloaded to ", config.folder, "; run: hotrow config fetch ",
         config.path);
  }
  return config.folder;
}

uint64_t count_rows(const InputFile& keys, const InputFile& vectors, uint32_t width) {
  if (keys.size() == 0 || keys.size() % sizeof(int64_t) != 0) {
    fail(keys.path(), ": found ", keys.size(),
         " bytes, expected a positive multiple of 8 (int64 keys); the file is truncated or empty");
  }
  const uint64_t rows = keys.size() / sizeof(int64_t);
  if (rows > kMaxRows) fail(keys.path(), ": found ", rows, " keys, expected at most ", kMaxRows);
  if (vectors.size() != rows * width * sizeof(float)) {
    fail(vectors.path(), ": found ", vectors.size(), " bytes, expected ",
         rows * width * sizeof(float), " (", rows, " keys x ", width,
         " float32); a file is truncated or embedding_vecsize_per_table is wrong");
  }
  return rows;
}

// Calls work(first row, rows, on_caller) for chunks of a table, in parallel.
template <typename Work>
void for_chunks(uint64_t rows, uint32_t width, Work work) {
  const uint64_t step = kChunkBytes / (width * sizeof(float));
  parallel_for((rows + step - 1) / step, [&](uint64_t chunk, bool on_caller) {
    work(chunk * step, std::min(step, rows - chunk * step), on_caller);
  });
}

}  // namespace

TableFiles::TableFiles(const TableConfig& config)
    : config_(config),
      keys_(downloaded_folder(config) + "/key"),
      vectors_(config.folder + "/emb_vector"),
      rows_(count_rows(keys_, vectors_, config.format.width)) {}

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

void TableFiles::for_keys(
    const std::function<void(uint64_t, const std::vector<int64_t>&)>& visit) const {
  constexpr uint64_t kStep = kBatchBytes / sizeof(int64_t);
  for (uint64_t first = 0; first < rows_; first += kStep) visit(first, read_keys(first, kStep));
}

void TableFiles::read_rows(uint64_t first, uint64_t count, std::byte* out) const {
  const RowFormat format = config_.format;
  const uint64_t file_row_bytes = format.width * sizeof(float);
  if (format.storage == Storage::kFp32) {
    return vectors_.read(first * file_row_bytes, count * file_row_bytes, out);
  }
  const uint64_t batch_rows = kBatchBytes / file_row_bytes;
  std::vector<float> values(batch_rows * format.width);
  for (uint64_t i = 0; i < count; ++i) {
    if (i % batch_rows == 0) {
      vectors_.read((first + i) * file_row_bytes, std::min(batch_rows, count - i) * file_row_bytes,
                    values.data());
    }
    if (!encode_row(format, &values[i % batch_rows * format.width], out + i * format.bytes())) {
      fail_to_encode(format, concat(vectors_.path(), ": row ", first + i));
    }
  }
}

void TableFiles::load_rows(std::byte* rows, const Progress& progress) const {
  const RowFormat format = config_.format;
  std::atomic<uint64_t> rows_done{0};
  for_chunks(rows_, format.width, [&](uint64_t first, uint64_t count, bool on_caller) {
    read_rows(first, count, rows + first * format.bytes());
    const uint64_t done = rows_done += count;
    if (on_caller && progress) progress(done * format.width * sizeof(float), vectors_.size());
  });
  if (progress) progress(vectors_.size(), vectors_.size());
}

bool TableFiles::equals(const TableMemory& memory) const {
  const HostIndex index = memory.index();
  const uint64_t row_bytes = config_.format.bytes();
  std::atomic<bool> same{memory.shape().rows == rows_};
  std::atomic<uint64_t> distinct{0};
  const auto compare = [&](uint64_t first, uint64_t count) {
    std::vector<std::byte> rows(count * row_bytes);
    read_rows(first, count, rows.data());
    bool matches = std::memcmp(rows.data(), memory.rows() + first * row_bytes, rows.size()) == 0;
    const std::vector<int64_t> keys = read_keys(first, count);
    uint64_t last_rows = 0;
    for (uint64_t i = 0; matches && i < count; ++i) {
      if (i + kPrefetchDistance < count) index.prefetch(keys[i + kPrefetchDistance]);
      const IndexEntry* entry = index.find(keys[i]);
      matches = entry && entry->location >= first + i;  // Later, if the key repeats.
      last_rows += matches && entry->location == first + i;
    }
    distinct += last_rows;
    if (!matches) same = false;
  };
  const uint64_t batch_rows = kBatchBytes / (config_.format.width * sizeof(float));
  for_chunks(rows_, config_.format.width, [&](uint64_t first, uint64_t count, bool) {
    for (uint64_t done = 0; same && done < count; done += batch_rows) {
      compare(first + done, std::min(batch_rows, count - done));
    }
  });
  return same && distinct == rows_ - memory.header().duplicate_keys;
}

uint64_t count_file_rows(const TableConfig& config) {
  if (config.is_tiered() && identity_of(config.folder + "/key").empty()) return 0;
  return TableFiles(config).rows();
}

}  // namespace hotrow
