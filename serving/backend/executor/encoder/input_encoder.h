// Turns a request's raw inputs, such as string ids, into the inputs of the graph. It runs before
// Model::check, so the batching and the runtimes see only numbers. bundle/encoded_inputs.py
// describes its work, and serving/runtimes/encoding.py writes that description.
#pragma once

#include <array>

#include "backend/executor/encoder/log_ids.h"
#include "backend/executor/encoder/raw_values.h"

namespace hotrow::executor {

// Threads may share one.
class InputEncoder {
 public:
  using Buffers = std::vector<std::unique_ptr<std::byte[]>>;

  explicit InputEncoder(const nlohmann::json& description);

  // What a caller sends, and what the graph takes.
  const std::vector<TensorSpec>& raw_inputs() const { return raw_inputs_; }
  const std::vector<TensorSpec>& graph_inputs() const { return graph_inputs_; }

  // Fails for a malformed request. The result points into `raw`'s data, and into memory that this
  // adds to `buffers`.
  Request encode(const Request& raw, Buffers& buffers) const;

 private:
  enum class Function { kCopy, kFarmhash, kSiphash, kLogId, kLogBag, kStandardise };

  struct Source {
    size_t input;
    Function function;
    std::array<uint64_t, 2> salt;
    uint64_t seed;
    // It reads every `width`th element of the input, starting at `item`.
    size_t item, width;
    double mean, deviation, limit, missing;
  };

  size_t raw_position(const std::string& name) const;
  Source parse_source(const nlohmann::json& source) const;
  Shape encoded_shape(size_t graph_input, const Request& raw) const;
  int64_t key_of(const Source& source, const RawValues& values, size_t position) const;
  void write(const Source& source, const RawValues& values, size_t position, DataType type,
             std::byte* destination) const;

  std::vector<TensorSpec> raw_inputs_, graph_inputs_;
  // For each of the graph's inputs, what fills its last axis. One without sources is passed on.
  std::vector<std::vector<Source>> sources_;
  std::vector<size_t> first_raw_input_;
  std::optional<LogIds> log_ids_;
};

}  // namespace hotrow::executor
