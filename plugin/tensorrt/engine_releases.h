// Follows a bundle's releases for an engine that Triton's TensorRT backend runs.
//
// Triton launches the engine and sends its replies without us, so a batch cannot be repeated. The
// gate therefore runs each in a ReadTransaction that pins the tables, and rows change between
// batches. A release of weights is held back, and `hotrow serve` replaces the engine.
#pragma once

#include "core/lookup/release_follower.h"
#include "triton/engine_batch.h"

namespace hotrow {

class EngineReleases : public std::enable_shared_from_this<EngineReleases> {
 public:
  // All the nodes of a model share one. The engine must have the weights that are the latest now.
  static std::shared_ptr<EngineReleases> follow(const TableConfig& any_table);
  EngineReleases(const std::string& config_path, const std::string& model);

  // Applies to the model instance that Triton is initialising on this thread.
  void fence_this_instance() const;

 private:
  triton::FinishBatch begin_batch();

  std::optional<StatusLock> joint_refusal_;
  std::optional<ReleaseFollower> follower_;
  const triton::BeginBatch begin_batch_ = [this] { return begin_batch(); };
};

}  // namespace hotrow
