// One set of a model's dense weights in host memory. A release replaces it with another.
#pragma once

#include <mutex>

#include "backend/executor/onnxruntime.h"

namespace hotrow::executor {

class Weights {
 public:
  // The program must outlive this.
  Weights(const Program& program, StoredWeights stored);
  // Returns null unless Python has prepared these weights. Fails if it has found that it cannot.
  static std::shared_ptr<const Weights> find_prepared(const Program& program,
                                                      const std::string& id);

  // Beside compiled code, this is loaded only once a request needs it.
  const OnnxModel& onnx() const;
  std::byte* packed() const { return packed_; }
  size_t packed_bytes() const { return packed_bytes_; }

 private:
  const Program& program_;
  const size_t packed_bytes_;
  HostBuffer buffer_;
  std::byte* const packed_;
  mutable std::mutex mutex_;
  mutable std::string graph_;
  mutable std::unique_ptr<OnnxModel> onnx_;
};

using SharedWeights = std::shared_ptr<const Weights>;

}  // namespace hotrow::executor
