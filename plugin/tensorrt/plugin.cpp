// HPS_TRT: keys [...] -> rows [..., emb_vec_size].
// HPS_DOT_TRT: keys [batch, n] and dense [batch, emb_vec_size] -> [batch, columns].
#include "tensorrt/plugin.h"

#include "tensorrt/execution.h"

namespace hotrow {
namespace {

using namespace trt;

constexpr int32_t kSuccess = 0, kFailure = -1;

const char* name_of(NodeKind kind) { return kind == NodeKind::kLookup ? "HPS_TRT" : "HPS_DOT_TRT"; }

// No exception may reach TensorRT, so each becomes a logged cause and the call's failure value.
template <typename Result, typename Work>
Result guarded(NodeKind kind, Result failure, Work work) noexcept {
  try {
    return work();
  } catch (const std::exception& error) {
    log(concat(name_of(kind), ": ", error.what()));
    return failure;
  }
}

class Plugin final : public IPluginV3,
                     public IPluginV3OneCore,
                     public IPluginV3OneBuild,
                     public IPluginV3OneRuntime {
 public:
  Plugin(PluginData data, Execution execution, TensorRTPhase phase)
      : data_(std::move(data)),
        execution_(std::move(execution)),
        phase_(phase),
        fields_(data_.serialise()),
        collection_{static_cast<int32_t>(fields_.size()), fields_.data()} {}

  IPluginCapability* getCapabilityInterface(PluginCapabilityType type) noexcept override {
    if (type == PluginCapabilityType::kBUILD) return static_cast<IPluginV3OneBuild*>(this);
    if (type == PluginCapabilityType::kRUNTIME) return static_cast<IPluginV3OneRuntime*>(this);
    return static_cast<IPluginV3OneCore*>(this);
  }

  IPluginV3* clone() noexcept override {
    return guarded<IPluginV3*>(data_.kind, nullptr, [&] { return copy().release(); });
  }

  const char* getPluginName() const noexcept override { return name_of(data_.kind); }
  const char* getPluginVersion() const noexcept override { return "1"; }
  const char* getPluginNamespace() const noexcept override { return ""; }

  int32_t configurePlugin(Tensors, int32_t, Tensors, int32_t) noexcept override { return kSuccess; }
  int32_t getNbOutputs() const noexcept override { return 1; }

  int32_t getOutputDataTypes(DataType* out, int32_t, const DataType* in,
                             int32_t inputs) const noexcept override {
    return status_of([&] {
      check_input_count(inputs);
      out[0] = is_lookup() ? DataType::kFLOAT : in[1];
    });
  }

  int32_t getOutputShapes(const DimsExprs* in, int32_t inputs, const DimsExprs*, int32_t,
                          DimsExprs* out, int32_t, IExprBuilder& builder) noexcept override {
    return status_of([&] {
      check_input_count(inputs);
      const int32_t rank = in[0].nbDims;
      if (is_lookup() ? rank >= Dims::MAX_DIMS : rank != 2) {
        fail("found keys of rank ", rank, ", expected ", is_lookup() ? "at most 7" : "2");
      }
      out[0] = in[0];
      if (is_lookup()) {
        out[0].d[out[0].nbDims++] = builder.constant(data_.emb_vec_size);
      } else {
        out[0].d[1] = builder.constant(data_.columns.size());
      }
    });
  }

  bool supportsFormatCombination(int32_t position, Tensors all, int32_t,
                                 int32_t) noexcept override {
    const DataType type = all[position].desc.type;
    if (all[position].desc.format != TensorFormat::kLINEAR) return false;
    if (position == 0) return type == DataType::kINT32 || type == DataType::kINT64;
    if (is_lookup()) return type == DataType::kFLOAT;
    return (type == DataType::kFLOAT || type == DataType::kHALF) && type == all[1].desc.type;
  }

  // A builder calls this and attachToContext too. Its plugins open no table unless it runs them.
  int32_t onShapeChange(const PluginTensorDesc* in, int32_t inputs, const PluginTensorDesc*,
                        int32_t) noexcept override {
    return status_of([&] {
      check_input_count(inputs);
      if (phase_ == TensorRTPhase::kRUNTIME) execution_.prepare(data_, in);
    });
  }

  IPluginV3* attachToContext(IPluginResourceContext*) noexcept override {
    return guarded<IPluginV3*>(data_.kind, nullptr, [&] {
      std::unique_ptr<Plugin> attached = copy();
      if (phase_ == TensorRTPhase::kRUNTIME) attached->execution_.open_cache(data_);
      return attached.release();
    });
  }

  int32_t enqueue(const PluginTensorDesc* in, const PluginTensorDesc* out,
                  const void* const* inputs, void* const* outputs, void*,
                  CUstream_st* stream) noexcept override {
    return status_of([&] { execution_.run(data_, in, out, inputs, outputs, stream); });
  }

  const PluginFieldCollection* getFieldsToSerialize() noexcept override { return &collection_; }

 private:
  bool is_lookup() const { return data_.kind == NodeKind::kLookup; }

  std::unique_ptr<Plugin> copy() const {
    return std::make_unique<Plugin>(data_, execution_.detached(), phase_);
  }

  void check_input_count(int32_t inputs) const {
    const int32_t expected = is_lookup() ? 1 : 2;
    if (inputs != expected) fail("found ", inputs, " inputs, expected ", expected);
  }

  template <typename Work>
  int32_t status_of(Work work) const noexcept {
    return guarded(data_.kind, kFailure, [&] {
      work();
      return kSuccess;
    });
  }

  const PluginData data_;
  Execution execution_;
  const TensorRTPhase phase_;
  const std::vector<PluginField> fields_;
  const PluginFieldCollection collection_;
};

class Creator final : public IPluginCreatorV3One {
 public:
  explicit Creator(NodeKind kind) : kind_(kind) {}

  IPluginV3* createPlugin(const char*, const PluginFieldCollection* fields,
                          TensorRTPhase phase) noexcept override {
    return guarded<IPluginV3*>(kind_, nullptr, [&] {
      PluginData data = PluginData::parse(kind_, fields, phase);
      Execution execution;
      // An engine whose tables are missing should fail to load, not fail its first request.
      if (phase == TensorRTPhase::kRUNTIME) execution.open_table(data);
      return new Plugin(std::move(data), std::move(execution), phase);
    });
  }

  const PluginFieldCollection* getFieldNames() noexcept override {
    return PluginData::attribute_names(kind_);
  }
  const char* getPluginName() const noexcept override { return name_of(kind_); }
  const char* getPluginVersion() const noexcept override { return "1"; }
  const char* getPluginNamespace() const noexcept override { return ""; }

 private:
  const NodeKind kind_;
};

}  // namespace

const std::array<IPluginCreatorInterface*, 2>& plugin_creators() {
  static const std::array<IPluginCreatorInterface*, 2> creators = {
      new Creator(NodeKind::kLookup), new Creator(NodeKind::kInteraction)};
  return creators;
}

}  // namespace hotrow
