#include "backend/executor/weights.h"

#include <cstring>

#include "core/base/file.h"
#include "core/base/log.h"

namespace hotrow::executor {

Weights::Weights(const Program& program, StoredWeights stored)
    : program_(program),
      packed_bytes_(stored.packed.size()),
      packed_(buffer_.reserve(std::max(packed_bytes_, kAlignment))),
      graph_(std::move(stored.graph)) {
  std::memcpy(packed_, stored.packed.data(), packed_bytes_);
  if (!program.compiled) {
    onnx();  // A graph that ONNX Runtime refuses must fail now, and not at the first request.
  } else if (const size_t needed = packed_size(program.compiled->weights);
             needed != packed_bytes_) {
    fail("the program's weights have ", packed_bytes_, " bytes, and should have ", needed);
  }
}

SharedWeights Weights::find_prepared(const Program& program, const std::string& id) {
  // serving/runtimes/preparing.py writes these files.
  const std::string folder = concat(program.prepared_folder, "/weights-", id);
  const std::string failure = folder + "/failure.txt";
  StoredWeights stored;
  try {
    if (identity_of(folder).empty()) return nullptr;
    if (!identity_of(failure).empty()) fail(InputFile(failure).read_all());
    stored = StoredWeights::read(folder);
  } catch (const Error&) {
    if (identity_of(folder).empty()) return nullptr;  // Newer weights have just replaced them.
    throw;
  }
  return std::make_shared<Weights>(program, std::move(stored));
}

const OnnxModel& Weights::onnx() const {
  const std::lock_guard lock(mutex_);
  if (onnx_) return *onnx_;
  if (program_.compiled) {
    log_warning(
        "a request has sizes that the compiled code cannot take, so ONNX Runtime runs such "
        "requests on the CPU");
  }
  onnx_ = std::make_unique<OnnxModel>(program_, graph_);
  std::string().swap(graph_);
  return *onnx_;
}

}  // namespace hotrow::executor
