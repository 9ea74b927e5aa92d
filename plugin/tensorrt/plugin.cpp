// The operators that docs/formats.md defines, as TensorRT plugins.
#include "tensorrt/plugin.h"

#include <algorithm>

#include "core/base/log.h"
#include "tensorrt/execution.h"

namespace hotrow {
namespace {

using namespace trt;

constexpr int32_t kSuccess = 0, kFailure = -1;

const char* name_of(NodeKind kind) {
  return kind == NodeKind::kInteraction ? "HPS_DOT_TRT" : "HPS_TRT";
}

const char* version_of(NodeKind kind) { return kind == NodeKind::kLookups ? "2" : "1"; }

// No exception may reach TensorRT, so each one is logged and the call returns `failure`.
template <typename Result, typename Work>
Result guarded(NodeKind kind, Result failure, Work work) noexcept {
  try {
    return work();
  } catch (const std::exception& error) {
    log_error(concat(name_of(kind), ": ", error.what()));
  } catch (...) {
    log_error(concat(name_of(kind), ": an unknown exception"));
  }
  return failure;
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
  const char* getPluginVersion() const noexcept override { return version_of(data_.kind); }
  const char* getPluginNamespace() const noexcept override { return ""; }

  int32_t configurePlugin(Tensors, int32_t, Tensors, int32_t) noexcept override { return kSuccess; }
  int32_t getNbOutputs() const noexcept override { return data_.lookups(); }

  int32_t getOutputDataTypes(DataType* out, int32_t outputs, const DataType* in,
                             int32_t inputs) const noexcept override {
    return status_of([&] {
      check_counts(inputs, outputs);
      std::fill_n(out, outputs, is_interaction() ? in[1] : row_type());
    });
  }

  int32_t getOutputShapes(const DimsExprs* in, int32_t inputs, const DimsExprs*, int32_t,
                          DimsExprs* out, int32_t outputs,
                          IExprBuilder& builder) noexcept override {
    return status_of([&] {
      check_counts(inputs, outputs);
      for (int32_t i = 0; i < outputs; ++i) out[i] = output_shape(i, in, builder);
    });
  }

  bool supportsFormatCombination(int32_t position, Tensors all, int32_t inputs,
                                 int32_t) noexcept override {
    const DataType type = all[position].desc.type;
    if (all[position].desc.format != TensorFormat::kLINEAR) return false;
    for (const PluginData::Inputs& at : data_.inputs) {
      if (position == at.keys) return type == DataType::kINT32 || type == DataType::kINT64;
      if (position == at.offsets) return type == DataType::kINT64;
      if (position == at.weights) return type == DataType::kFLOAT;
    }
    if (!is_interaction()) return position >= inputs && type == row_type();
    return (type == DataType::kFLOAT || type == DataType::kHALF) && type == all[1].desc.type;
  }

  // The builder also calls this and attachToContext, so in the build phase they open no table.
  int32_t onShapeChange(const PluginTensorDesc* in, int32_t inputs, const PluginTensorDesc*,
                        int32_t outputs) noexcept override {
    return status_of([&] {
      check_counts(inputs, outputs);
      if (phase_ == TensorRTPhase::kRUNTIME) execution_.prepare(data_, in);
    });
  }

  IPluginV3* attachToContext(IPluginResourceContext*) noexcept override {
    return guarded<IPluginV3*>(data_.kind, nullptr, [&] {
      std::unique_ptr<Plugin> attached = copy();
      if (phase_ == TensorRTPhase::kRUNTIME) attached->execution_.open_caches(data_);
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
  bool is_interaction() const { return data_.kind == NodeKind::kInteraction; }
  DataType row_type() const { return data_.gives_fp16() ? DataType::kHALF : DataType::kFLOAT; }

  DimsExprs output_shape(int32_t i, const DimsExprs* in, IExprBuilder& builder) const {
    const PluginData::Inputs& at = data_.inputs[i];
    DimsExprs shape = in[at.keys];
    const auto expect_rank = [](const char* what, int32_t rank, int32_t lowest, int32_t highest) {
      if (rank >= lowest && rank <= highest) return;
      fail("found ", what, " of rank ", rank, ", expected ", lowest, " to ", highest);
    };
    if (is_interaction()) {
      expect_rank("keys", shape.nbDims, 2, 2);
      shape.d[1] = builder.constant(data_.columns.size());
      return shape;
    }
    if (at.offsets != PluginData::kAbsent) {
      shape = in[at.offsets];
      expect_rank("offsets", shape.nbDims, 1, 1);
      shape.d[0] = builder.operation(DimensionOperation::kSUB, *shape.d[0], *builder.constant(1));
    } else if (data_.combiner[i]) {
      expect_rank("keys", shape.nbDims, 1, Dims::MAX_DIMS);
      --shape.nbDims;  // Pooling removes the last axis.
    } else {
      expect_rank("keys", shape.nbDims, 0, Dims::MAX_DIMS - 1);
    }
    shape.d[shape.nbDims++] = builder.constant(data_.emb_vec_size[i]);
    return shape;
  }

  std::unique_ptr<Plugin> copy() const {
    return std::make_unique<Plugin>(data_, execution_.detached(), phase_);
  }

  void check_counts(int32_t inputs, int32_t outputs) const {
    if (inputs == data_.input_count && outputs == getNbOutputs()) return;
    fail("found ", inputs, " inputs and ", outputs, " outputs, expected ", data_.input_count,
         " and ", getNbOutputs());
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
  Creator(NodeKind kind, const char* plugin_namespace)
      : kind_(kind), namespace_(plugin_namespace) {}

  IPluginV3* createPlugin(const char*, const PluginFieldCollection* fields,
                          TensorRTPhase phase) noexcept override {
    return guarded<IPluginV3*>(kind_, nullptr, [&] {
      PluginData data = PluginData::parse(kind_, fields, phase);
      Execution execution;
      // An engine whose tables are missing should fail to load, not fail its first request.
      if (phase == TensorRTPhase::kRUNTIME) execution.open_tables(data);
      return new Plugin(std::move(data), std::move(execution), phase);
    });
  }

  const PluginFieldCollection* getFieldNames() noexcept override {
    return PluginData::attribute_names(kind_);
  }
  const char* getPluginName() const noexcept override { return name_of(kind_); }
  const char* getPluginVersion() const noexcept override { return version_of(kind_); }
  const char* getPluginNamespace() const noexcept override { return namespace_; }

 private:
  const NodeKind kind_;
  const char* const namespace_;
};

}  // namespace

Creators make_creators(const char* plugin_namespace) {
  return {new Creator(NodeKind::kLookup, plugin_namespace),
          new Creator(NodeKind::kInteraction, plugin_namespace),
          new Creator(NodeKind::kLookups, plugin_namespace)};
}

}  // namespace hotrow
