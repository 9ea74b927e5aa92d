#include "tensorrt/engine_releases.h"

#include <dlfcn.h>

#include <cstdlib>
#include <filesystem>

#include "core/base/shared_pool.h"
#include "core/lookup/read_transaction.h"

namespace hotrow {
namespace {

// Returns null if the gate is not loaded.
auto find_gate() {
  using Function = decltype(triton::hotrow_fence_instance);
  return reinterpret_cast<Function*>(dlsym(RTLD_DEFAULT, "hotrow_fence_instance"));
}

}  // namespace

std::shared_ptr<EngineReleases> EngineReleases::follow(const TableConfig& any_table) {
  static auto& pool = *new SharedPool<EngineReleases>;
  const std::string config = std::filesystem::weakly_canonical(any_table.path);
  return pool.get(config,
                  [&] { return std::make_shared<EngineReleases>(config, any_table.model); });
}

EngineReleases::EngineReleases(const std::string& config_path, const std::string& model) {
  std::vector<std::shared_ptr<HostTable>> tables;
  for (const TableConfig& table : read_config(config_path)) {
    if (table.model == model) tables.push_back(HostTable::open(table));
  }
  const std::string bundle = TablePlace(tables.front()->folder()).bundle;
  // A tiered table's store has a release as soon as it is logged, and nothing can hold that back.
  const bool has_tiers =
      std::any_of(tables.begin(), tables.end(), std::mem_fn(&HostTable::is_tiered));
  if (!bundle.empty() && (has_tiers || !find_gate())) {
    joint_refusal_.emplace(bundle + "/tables").post_refusal();
  }
  WeightsSource weights;
  if (const auto list = ReleaseFile(bundle).read()) {
    weights.first.id = list->releases.back().weights;
  }
  weights.is_reloaded = std::getenv("HOTROW_TABLE_OWNER") != nullptr;
  follower_.emplace(config_path, tables, weights);
  ReadTransaction(*follower_, true).run([](const DenseWeights&) {});  // Wait for a whole version.
}

void EngineReleases::fence_this_instance() const {
  if (const auto fence = find_gate()) {
    fence(std::shared_ptr<const triton::BeginBatch>(shared_from_this(), &begin_batch_));
  }
}

triton::FinishBatch EngineReleases::begin_batch() {
  // The gate keeps a finished batch for a while, and so perhaps for longer than the engine.
  struct Batch {
    explicit Batch(std::shared_ptr<EngineReleases> owner)
        : releases(std::move(owner)), transaction(*releases->follower_, true, true) {}

    std::shared_ptr<EngineReleases> releases;
    ReadTransaction transaction;
  };
  const auto batch = std::make_shared<Batch>(shared_from_this());
  batch->transaction.begin();
  return [batch] { return batch->transaction.finish(); };
}

}  // namespace hotrow
