// A model's tables on one GPU, and lookups in them.
#pragma once

#include "backend/executor/tables.h"
#include "cuda/lookup/interaction.h"
#include "cuda/lookup/miss_buffer.h"

namespace hotrow::executor {

struct GpuTables {
  GpuTables(const Tables& tables, int device, const std::vector<InteractionSpec>& specs = {});

  // Whether a lookup may wait for a store, which a CUDA graph cannot do.
  bool has_tiers() const;

  const Tables& tables;
  const int device;
  const std::vector<InteractionSpec> interaction_specs;
  std::vector<std::shared_ptr<Cache>> caches;
  std::vector<std::unique_ptr<Interaction>> interactions;
};

// Waits for the stream. It fails if the GPU has, or if a table has become stale, since a replayed
// graph does not pass through the checks that a launch makes.
void wait_for(Stream stream, const GpuTables& gpu);

// Queues lookups on a stream. It must outlive any CUDA graph that captures them.
class GpuLookups final : public Lookups {
 public:
  GpuLookups(const GpuTables& gpu, const LookupNodes& nodes, Stream stream)
      : gpu_(gpu), nodes_(nodes), stream_(stream) {}

  // Tells that the batch has `padded_rows` rows, and where on the GPU its live rows are counted.
  void skip_padding(const int32_t* live_rows, int64_t padded_rows) {
    live_rows_ = live_rows;
    padded_rows_ = padded_rows;
  }

  void look_up(int64_t node, const Tensors& inputs, const Tensors& outputs) override;
  void interact(int64_t node, const Tensor& keys, const Tensor& dense,
                const Tensor& output) override;

 private:
  const GpuTables& gpu_;
  const LookupNodes& nodes_;
  const Stream stream_;
  MissBuffer misses_;
  const int32_t* live_rows_ = nullptr;
  int64_t padded_rows_ = 0;
};

}  // namespace hotrow::executor
