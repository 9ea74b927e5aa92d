#include "core/host_table.h"

#include <atomic>

#include "core/file.h"
#include "core/parallel.h"
#include "core/shared_pool.h"

namespace hotrow {
namespace {

// Part of a segment's name, so that builds that disagree about the layout never share one.
constexpr int kLayoutVersion = 1;
// Room for rows to be rewritten by copy while readers still use the old ones: one in this many.
constexpr uint64_t kSpareRatio = 32;
// Row numbers are 32 bits wide, and must cover the spare rows too.
constexpr uint64_t kMaxRows = 4'000'000'000;
constexpr uint64_t kChunkBytes = 8 << 20;
constexpr uint64_t kMaxSeeds = 64;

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

}  // namespace

std::shared_ptr<HostTable> HostTable::open(const TableConfig& config, const Progress& progress) {
  static auto& pool = *new SharedPool<HostTable>;
  const InputFile keys(config.folder + "/key"), vectors(config.folder + "/emb_vector");
  const std::string identity =
      concat("hotrow", kLayoutVersion, '-', keys.identity(), '-', vectors.identity(), '-',
             config.format.width, kStorageNames[static_cast<int>(config.format.storage)],
             config.keys_are_32_bit ? "-32" : "-64");
  return pool.get(identity, [&] {
    return std::shared_ptr<HostTable>(new HostTable(config, identity, keys, vectors, progress));
  });
}

HostTable::HostTable(const TableConfig& config, std::string identity, const InputFile& keys,
                     const InputFile& vectors, const Progress& progress)
    : identity_(std::move(identity)),
      format_(config.format),
      keys_are_32_bit_(config.keys_are_32_bit),
      row_count_(count_rows(keys, vectors, format_.width)) {
  const uint64_t row_room = row_count_ + row_count_ / kSpareRatio + 1;
  const uint64_t bytes = rows_offset() + align(row_room * format_.bytes());
  segment_ = Segment::attach(identity_, bytes);
  if (segment_) return;

  segment_ = Segment::create(identity_, bytes);
  const uint64_t file_row_bytes = format_.width * sizeof(float);
  const uint64_t chunk_rows = kChunkBytes / file_row_bytes;
  auto indexing = std::async(std::launch::async, [&] { load_index(keys); });
  std::atomic<uint64_t> rows_done{0};
  parallel_for((row_count_ + chunk_rows - 1) / chunk_rows, [&](uint64_t chunk, bool on_caller) {
    const uint64_t count = std::min(chunk_rows, row_count_ - chunk * chunk_rows);
    load_rows(vectors, chunk * chunk_rows, count);
    const uint64_t done = rows_done += count;
    if (on_caller && progress) progress(done * file_row_bytes, vectors.size());
  });
  indexing.get();
  if (progress) progress(vectors.size(), vectors.size());
  segment_->publish();
}

IndexView HostTable::index() const {
  return {reinterpret_cast<IndexEntry*>(segment_->data() + kAlignment), buckets_for(row_count_),
          header().index_seed};
}

void HostTable::load_index(const InputFile& keys) {
  std::vector<int64_t> chunk(std::min(row_count_, kChunkBytes / sizeof(int64_t)));
  for (uint64_t seed = 0; seed < kMaxSeeds; ++seed) {
    header().index_seed = seed;
    IndexBuilder builder(index());
    for (uint64_t first = 0; first < row_count_; first += chunk.size()) {
      const uint64_t count = std::min<uint64_t>(chunk.size(), row_count_ - first);
      keys.read(first * sizeof(int64_t), count * sizeof(int64_t), chunk.data());
      for (uint64_t i = 0; keys_are_32_bit_ && i < count; ++i) {
        if (chunk[i] < INT32_MIN || chunk[i] > int64_t{UINT32_MAX}) {
          fail(keys.path(), ": found key ", chunk[i], " in row ", first + i,
               ", expected 32-bit keys because supportlonglong is false");
        }
        chunk[i] = signed_key32(chunk[i]);
      }
      builder.add(chunk.data(), count);
    }
    if (builder.finish()) {
      header().duplicate_keys = builder.duplicates();
      return;
    }
  }
  fail(keys.path(), ": the keys collide under each of ", kMaxSeeds, " hash seeds");
}

void HostTable::load_rows(const InputFile& vectors, uint64_t first, uint64_t count) {
  const uint64_t file_row_bytes = format_.width * sizeof(float);
  std::byte* out = rows() + first * format_.bytes();
  if (format_.storage == Storage::kFp32) {
    return vectors.read(first * file_row_bytes, count * file_row_bytes, out);
  }
  // Small enough to stay in the core's own cache between reading and converting.
  const uint64_t batch_rows = (256 << 10) / file_row_bytes;
  std::vector<float> values(batch_rows * format_.width);
  for (uint64_t i = 0; i < count; ++i) {
    if (i % batch_rows == 0) {
      vectors.read((first + i) * file_row_bytes, std::min(batch_rows, count - i) * file_row_bytes,
                   values.data());
    }
    if (!encode_row(format_, &values[i % batch_rows * format_.width], out + i * format_.bytes())) {
      fail(vectors.path(), ": row ", first + i, " has a value outside the range of ",
           kStorageNames[static_cast<int>(format_.storage)],
           "; choose a wider format in embedding_storage_per_table");
    }
  }
}

}  // namespace hotrow
