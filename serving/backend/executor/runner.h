// A runner takes one batch at a time through a session: it owns the buffers on the way.
#pragma once

#include "backend/executor/tables.h"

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
  virtual Tensors run(const Tensors& inputs, int64_t live_rows, TableVersions& versions) = 0;
};

class CpuRunner final : public Runner {
 public:
  CpuRunner(std::unique_ptr<Session> session, const LookupNodes& nodes)
      : session_(std::move(session)), nodes_(nodes) {}

  void place(Tensors& inputs) override { pack_into(buffer_.reserve(packed_size(inputs)), inputs); }

  Tensors run(const Tensors& inputs, int64_t, TableVersions& versions) override {
    HostLookups lookups(nodes_, versions);
    return session_->run(inputs, lookups);
  }

 private:
  const std::unique_ptr<Session> session_;
  const LookupNodes& nodes_;
  HostBuffer buffer_;
};

// What one device holds for all of a model's runners: the weights and, on a GPU, the caches.
class CompiledModel {
 public:
  // The program and the tables must outlive the result, and it its runners.
  static std::unique_ptr<CompiledModel> open(const Program& program, const Tables& tables,
                                             int device);
  virtual ~CompiledModel() = default;

  virtual std::unique_ptr<Runner> new_runner() const = 0;

 protected:
  // `weights` is a copy of the program's packed weights on the device.
  static std::unique_ptr<Session> open_session(const Program& program, std::byte* weights,
                                               int device, void* stream);
};

std::unique_ptr<CompiledModel> open_on_gpu(const Program& program, const Tables& tables,
                                           int device);

}  // namespace hotrow::executor
