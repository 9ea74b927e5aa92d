// Prints the sizes, offsets, enum values and vtable slots that the plugin relies on: those of
// TensorRT's own headers if WITH_TENSORRT_HEADERS is defined, and otherwise those of abi.h.
#include <cstdio>
#include <cstring>

#ifdef WITH_TENSORRT_HEADERS
#include <NvInfer.h>
using namespace nvinfer1;
using nvinfer1::apiv::VExprBuilder;
#else
#include "tensorrt/abi.h"
using namespace hotrow::trt;
#endif

namespace {

void print(const char* what, long value) { std::printf("%s = %ld\n", what, value); }

// In the Itanium ABI, a pointer to a virtual method holds one more than its offset in the vtable.
template <typename Method>
long slot(Method method) {
  long words[2];
  std::memcpy(words, &method, sizeof words);
  return words[0] % 2 == 1 ? words[0] / static_cast<long>(sizeof(void*)) : -1;
}

// A method added by a subclass takes the slot after all of the base's.
template <typename Base>
struct Extended : Base {
  virtual void next() {}
};

struct OpenExprBuilder : IExprBuilder {
  static constexpr size_t impl_offset() { return offsetof(OpenExprBuilder, mImpl); }
};

}  // namespace

#define VALUE(expression) print(#expression, long(expression))
#define SIZE(type) print("size of " #type, sizeof(type))
#define OFFSET(type, field) print("offset of " #type "::" #field, offsetof(type, field))
#define SLOT(method) print("slot of " #method, slot(&method))
#define SLOT_COUNT(type) print("slots in " #type, slot(&Extended<type>::next))

int main() {
  VALUE(DataType::kFLOAT);
  VALUE(DataType::kHALF);
  VALUE(DataType::kINT32);
  VALUE(DataType::kINT64);
  VALUE(TensorFormat::kLINEAR);
  VALUE(PluginFieldType::kINT32);
  VALUE(PluginFieldType::kCHAR);
  VALUE(PluginFieldType::kINT64);
  VALUE(PluginCapabilityType::kCORE);
  VALUE(PluginCapabilityType::kBUILD);
  VALUE(PluginCapabilityType::kRUNTIME);
  VALUE(TensorRTPhase::kBUILD);
  VALUE(TensorRTPhase::kRUNTIME);
  VALUE(DimensionOperation::kSUB);
  VALUE(APILanguage::kCPP);

  SIZE(Dims);
  OFFSET(Dims, nbDims);
  OFFSET(Dims, d);

  SIZE(PluginTensorDesc);
  OFFSET(PluginTensorDesc, dims);
  OFFSET(PluginTensorDesc, type);
  OFFSET(PluginTensorDesc, format);
  OFFSET(PluginTensorDesc, scale);

  SIZE(DynamicPluginTensorDesc);
  OFFSET(DynamicPluginTensorDesc, desc);
  OFFSET(DynamicPluginTensorDesc, min);
  OFFSET(DynamicPluginTensorDesc, max);
  OFFSET(DynamicPluginTensorDesc, opt);

  SIZE(PluginField);
  OFFSET(PluginField, name);
  OFFSET(PluginField, data);
  OFFSET(PluginField, type);
  OFFSET(PluginField, length);

  SIZE(PluginFieldCollection);
  OFFSET(PluginFieldCollection, nbFields);
  OFFSET(PluginFieldCollection, fields);

  SIZE(InterfaceInfo);
  OFFSET(InterfaceInfo, kind);
  OFFSET(InterfaceInfo, major);
  OFFSET(InterfaceInfo, minor);

  SIZE(DimsExprs);
  OFFSET(DimsExprs, nbDims);
  OFFSET(DimsExprs, d);

  SLOT_COUNT(IVersionedInterface);
  SLOT(IVersionedInterface::getAPILanguage);
  SLOT(IVersionedInterface::getInterfaceInfo);

  SLOT_COUNT(IPluginV3);
  SLOT(IPluginV3::getCapabilityInterface);
  SLOT(IPluginV3::clone);

  SLOT_COUNT(IPluginV3OneCore);
  SLOT(IPluginV3OneCore::getPluginName);
  SLOT(IPluginV3OneCore::getPluginVersion);
  SLOT(IPluginV3OneCore::getPluginNamespace);

  SLOT_COUNT(IPluginV3OneBuild);
  SLOT(IPluginV3OneBuild::configurePlugin);
  SLOT(IPluginV3OneBuild::getOutputDataTypes);
  SLOT(IPluginV3OneBuild::getOutputShapes);
  SLOT(IPluginV3OneBuild::supportsFormatCombination);
  SLOT(IPluginV3OneBuild::getNbOutputs);
  SLOT(IPluginV3OneBuild::getWorkspaceSize);
  SLOT(IPluginV3OneBuild::getValidTactics);
  SLOT(IPluginV3OneBuild::getNbTactics);
  SLOT(IPluginV3OneBuild::getTimingCacheID);
  SLOT(IPluginV3OneBuild::getFormatCombinationLimit);
  SLOT(IPluginV3OneBuild::getMetadataString);

  SLOT_COUNT(IPluginV3OneRuntime);
  SLOT(IPluginV3OneRuntime::setTactic);
  SLOT(IPluginV3OneRuntime::onShapeChange);
  SLOT(IPluginV3OneRuntime::enqueue);
  SLOT(IPluginV3OneRuntime::attachToContext);
  SLOT(IPluginV3OneRuntime::getFieldsToSerialize);

  SLOT_COUNT(IPluginCreatorV3One);
  SLOT(IPluginCreatorV3One::createPlugin);
  SLOT(IPluginCreatorV3One::getFieldNames);
  SLOT(IPluginCreatorV3One::getPluginName);
  SLOT(IPluginCreatorV3One::getPluginVersion);
  SLOT(IPluginCreatorV3One::getPluginNamespace);

  print("offset of IExprBuilder::mImpl", OpenExprBuilder::impl_offset());
  SLOT(VExprBuilder::constant);
  SLOT(VExprBuilder::operation);

#ifdef WITH_TENSORRT_HEADERS
  using RegisterCreator = bool (IPluginRegistry::*)(IPluginCreatorInterface&, const char*);
  print(NV_TENSORRT_MAJOR == 10 ? "slot of registerCreator in 10" : "slot of registerCreator in 11",
        slot(static_cast<RegisterCreator>(&IPluginRegistry::registerCreator)));
#else
  print("slot of registerCreator in 10", kRegisterCreatorSlot10);
  print("slot of registerCreator in 11", kRegisterCreatorSlot11);
#endif
}
