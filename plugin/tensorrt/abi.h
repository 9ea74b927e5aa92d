// The part of TensorRT's binary plugin interface that we implement or call, declared here because
// TensorRT's wheels carry no headers. The order of virtual functions and of fields is the contract.
// tests/plugin/tensorrt/test_tensorrt_abi.py compares it with a record of the real headers.
#pragma once

#include <cstddef>
#include <cstdint>

struct CUstream_st;

namespace hotrow::trt {

enum class DataType : int32_t { kFLOAT = 0, kHALF = 1, kINT32 = 3, kINT64 = 8 };
enum class TensorFormat : int32_t { kLINEAR = 0 };
enum class PluginFieldType : int32_t { kINT32 = 5, kCHAR = 6, kINT64 = 10 };
enum class PluginCapabilityType : int32_t { kCORE = 0, kBUILD = 1, kRUNTIME = 2 };
enum class TensorRTPhase : int32_t { kBUILD = 0, kRUNTIME = 1 };
enum class DimensionOperation : int32_t { kSUB = 4 };
enum class APILanguage : int32_t { kCPP = 0 };

struct Dims {
  static constexpr int32_t MAX_DIMS = 8;
  int32_t nbDims;
  int64_t d[MAX_DIMS];
};

struct PluginTensorDesc {
  Dims dims;
  DataType type;
  TensorFormat format;
  float scale;
};

struct DynamicPluginTensorDesc {
  PluginTensorDesc desc;
  Dims min, max, opt;
};

struct PluginField {
  const char* name;
  const void* data;
  PluginFieldType type;
  int32_t length;
};

struct PluginFieldCollection {
  int32_t nbFields;
  const PluginField* fields;
};

struct InterfaceInfo {
  const char* kind;
  int32_t major, minor;
};

class IDimensionExpr;
class IPluginResourceContext;

struct DimsExprs {
  int32_t nbDims;
  const IDimensionExpr* d[Dims::MAX_DIMS];
};

struct VExprBuilder {
  virtual ~VExprBuilder() = default;
  virtual const IDimensionExpr* constant(int64_t) = 0;
  virtual const IDimensionExpr* operation(DimensionOperation, const IDimensionExpr&,
                                          const IDimensionExpr&) = 0;
};

// A handle: its methods forward to the object behind it.
struct IExprBuilder {
  virtual ~IExprBuilder() = default;
  const IDimensionExpr* constant(int64_t value) { return mImpl->constant(value); }
  const IDimensionExpr* operation(DimensionOperation op, const IDimensionExpr& first,
                                  const IDimensionExpr& second) {
    return mImpl->operation(op, first, second);
  }
  VExprBuilder* mImpl;
};

struct IVersionedInterface {
  virtual APILanguage getAPILanguage() const noexcept { return APILanguage::kCPP; }
  virtual InterfaceInfo getInterfaceInfo() const noexcept = 0;
  virtual ~IVersionedInterface() = default;
};

struct IPluginCapability : IVersionedInterface {};
struct IPluginCreatorInterface : IVersionedInterface {};

struct IPluginV3 : IVersionedInterface {
  InterfaceInfo getInterfaceInfo() const noexcept override { return {"PLUGIN", 1, 0}; }
  virtual IPluginCapability* getCapabilityInterface(PluginCapabilityType) noexcept = 0;
  virtual IPluginV3* clone() noexcept = 0;
};

struct IPluginV3OneCore : IPluginCapability {
  InterfaceInfo getInterfaceInfo() const noexcept override { return {"PLUGIN_V3ONE_CORE", 1, 0}; }
  virtual const char* getPluginName() const noexcept = 0;
  virtual const char* getPluginVersion() const noexcept = 0;
  virtual const char* getPluginNamespace() const noexcept = 0;
};

struct IPluginV3OneBuild : IPluginCapability {
  using Tensors = const DynamicPluginTensorDesc*;

  InterfaceInfo getInterfaceInfo() const noexcept override { return {"PLUGIN_V3ONE_BUILD", 1, 0}; }
  virtual int32_t configurePlugin(Tensors in, int32_t, Tensors out, int32_t) noexcept = 0;
  virtual int32_t getOutputDataTypes(DataType* out, int32_t, const DataType* in,
                                     int32_t) const noexcept = 0;
  virtual int32_t getOutputShapes(const DimsExprs* in, int32_t, const DimsExprs* shape_in, int32_t,
                                  DimsExprs* out, int32_t, IExprBuilder&) noexcept = 0;
  virtual bool supportsFormatCombination(int32_t position, Tensors in_then_out, int32_t,
                                         int32_t) noexcept = 0;
  virtual int32_t getNbOutputs() const noexcept = 0;
  virtual size_t getWorkspaceSize(Tensors, int32_t, Tensors, int32_t) const noexcept { return 0; }
  virtual int32_t getValidTactics(int32_t*, int32_t) noexcept { return 0; }
  virtual int32_t getNbTactics() noexcept { return 0; }
  virtual const char* getTimingCacheID() noexcept { return nullptr; }
  virtual int32_t getFormatCombinationLimit() noexcept { return 100; }
  virtual const char* getMetadataString() noexcept { return nullptr; }
};

struct IPluginV3OneRuntime : IPluginCapability {
  InterfaceInfo getInterfaceInfo() const noexcept override {
    return {"PLUGIN_V3ONE_RUNTIME", 1, 0};
  }
  virtual int32_t setTactic(int32_t) noexcept { return 0; }
  virtual int32_t onShapeChange(const PluginTensorDesc* in, int32_t, const PluginTensorDesc* out,
                                int32_t) noexcept = 0;
  virtual int32_t enqueue(const PluginTensorDesc* in, const PluginTensorDesc* out,
                          const void* const* inputs, void* const* outputs, void* workspace,
                          CUstream_st* stream) noexcept = 0;
  virtual IPluginV3* attachToContext(IPluginResourceContext*) noexcept = 0;
  virtual const PluginFieldCollection* getFieldsToSerialize() noexcept = 0;
};

struct IPluginCreatorV3One : IPluginCreatorInterface {
  InterfaceInfo getInterfaceInfo() const noexcept override {
    return {"PLUGIN CREATOR_V3ONE", 1, 0};
  }
  virtual IPluginV3* createPlugin(const char* layer, const PluginFieldCollection*,
                                  TensorRTPhase) noexcept = 0;
  virtual const PluginFieldCollection* getFieldNames() noexcept = 0;
  virtual const char* getPluginName() const noexcept = 0;
  virtual const char* getPluginVersion() const noexcept = 0;
  virtual const char* getPluginNamespace() const noexcept = 0;
};

// Unlike the plugin interfaces, the registry is not versioned: TensorRT 11 dropped four of its
// methods. This is the index of registerCreator(IPluginCreatorInterface&, const char*) in its
// vtable.
constexpr int kRegisterCreatorSlot10 = 12, kRegisterCreatorSlot11 = 8;

}  // namespace hotrow::trt
