// A runner takes one batch at a time through a session: it owns the buffers on the way.
#pragma once

#include <functional>

#include "backend/executor/tables.h"
#include "backend/executor/weights.h"

namespace hotrow::executor {

class Runner {
 public:
  virtual ~Runner() = default;

  // Whether it prepares for each set of shapes, so that batches should be padded to few of them.
  virtual bool replays_graphs() const { return false; }
  // Points the inputs, which have their padded shapes, at host memory for the caller to fill.
  virtual void place(Tensors& inputs) = 0;
  // The outputs are in host memory, and valid until the next call of either method. Lookups may
  // skip all but the first `live_rows` rows.
  virtual Tensors run(const Tensors& inputs, int64_t live_rows, const SharedWeights& weights) = 0;
};

class CpuRunner final : public Runner {
 public:
  // A session only refers to its weights, so opening one for new weights takes microseconds.
  using OpenSession = std::function<std::unique_ptr<Session>(const Weights&)>;

  CpuRunner(OpenSession open_session, const LookupNodes& nodes, const Tables& tables)
      : open_session_(std::move(open_session)), lookups_(nodes, tables) {}

  void place(Tensors& inputs) override { pack_into(buffer_.reserve(packed_size(inputs)), inputs); }

  Tensors run(const Tensors& inputs, int64_t, const SharedWeights& weights) override {
    if (weights != weights_) {
      session_ = open_session_(*weights);
      weights_ = weights;
    }
    return session_->run(inputs, lookups_);
  }

 private:
  const OpenSession open_session_;
  HostLookups lookups_;
  SharedWeights weights_;
  std::unique_ptr<Session> session_;
  HostBuffer buffer_;
};

// What one device holds for all of a model's runners. On a GPU, that is the weights and the caches.
class CompiledModel {
 public:
  // The program and the tables must outlive the result, and it its runners.
  static std::unique_ptr<CompiledModel> open(const Program& program, const Tables& tables,
                                             const Weights& weights, int device);
  virtual ~CompiledModel() = default;

  virtual std::unique_ptr<Runner> new_runner() const = 0;
  // CUDA graphs hold the address of a GPU's weights. So new ones are first staged beside them, and
  // then copied over them while no batch runs.
  virtual void stage(const Weights&) {}
  virtual void overwrite_with_staged() {}

 protected:
  // `weights` is a copy of the program's packed weights on the device.
  static std::unique_ptr<Session> open_session(const Program& program, std::byte* weights,
                                               int device, void* stream);
};

std::unique_ptr<CompiledModel> open_on_gpu(const Program& program, const Tables& tables,
                                           const Weights& weights, int device);

}  // namespace hotrow::executor
