// A table in host memory: one shared segment, laid out as
//
//   header | index | rows | spare rows
//
// Nothing in it moves or refers to an address, so every process can map and pin it, and pointers
// that a CUDA graph captured stay valid. The files are not read again after the load.
#pragma once

#include <functional>
#include <memory>
#include <string>

#include "core/config.h"
#include "core/index.h"
#include "core/pooling.h"
#include "core/segment.h"

namespace hotrow {

class InputFile;

// Called on the loading thread with the bytes read so far and the bytes in all.
using Progress = std::function<void(uint64_t, uint64_t)>;

class HOTROW_API HostTable {
 public:
  // Shares the table with this process's other users of the same files and format, or with the
  // process in HOTROW_TABLE_OWNER. Otherwise loads it.
  static std::shared_ptr<HostTable> open(const TableConfig& config, const Progress& progress = {});

  void lookup(const int64_t* keys, uint64_t count, float default_value, float* out) const;
  void pool(const int64_t* keys, uint64_t count, const Pooling& pooling, float default_value,
            float* out) const;

  const std::string& identity() const { return identity_; }
  const Segment& segment() const { return *segment_; }
  RowFormat format() const { return format_; }
  bool keys_are_32_bit() const { return keys_are_32_bit_; }
  uint64_t row_count() const { return row_count_; }
  uint64_t duplicate_keys() const { return header().duplicate_keys; }
  uint64_t index_bytes() const { return buckets_for(row_count_) * kBucketEntries * 16; }
  IndexView index() const;
  std::byte* rows() const { return segment_->data() + rows_offset(); }

 private:
  struct Header {
    uint64_t index_seed;
    uint64_t duplicate_keys;
  };
  static constexpr uint64_t kAlignment = 64 << 10;  // The largest page size in use.

  HostTable(const TableConfig& config, std::string identity, const InputFile& keys,
            const InputFile& vectors, const Progress& progress);

  Header& header() const { return *reinterpret_cast<Header*>(segment_->data()); }
  static uint64_t align(uint64_t bytes) { return (bytes + kAlignment - 1) & ~(kAlignment - 1); }
  uint64_t rows_offset() const { return kAlignment + align(index_bytes()); }

  void load_index(const InputFile& keys);
  void load_rows(const InputFile& vectors, uint64_t first, uint64_t count);
  template <typename Visit>
  void visit_rows(const int64_t* keys, uint64_t count, Visit visit) const;

  std::string identity_;
  RowFormat format_;
  bool keys_are_32_bit_;
  uint64_t row_count_;
  std::unique_ptr<Segment> segment_;
};

}  // namespace hotrow
