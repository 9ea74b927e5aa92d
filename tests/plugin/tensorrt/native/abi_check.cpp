// Compares plugin/tensorrt/abi.h with TensorRT's own headers. Prints each mismatch.
#include <NvInfer.h>

#include <cstdio>
#include <cstring>

#include "tensorrt/abi.h"

namespace ours = hotrow::trt;
namespace real = nvinfer1;

namespace {

int mismatches = 0;

void expect_equal(long found, long expected, const char* what) {
  if (found == expected) return;
  std::printf("%s: found %ld, expected %ld\n", what, found, expected);
  ++mismatches;
}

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

struct RealExprBuilder : real::IExprBuilder {
  static constexpr size_t impl_offset() { return offsetof(RealExprBuilder, mImpl); }
};

}  // namespace

#define SAME(expression) expect_equal(long(ours::expression), long(real::expression), #expression)
#define SAME_SIZE(type) expect_equal(sizeof(ours::type), sizeof(real::type), #type)
#define SAME_OFFSET(type, field) \
  expect_equal(offsetof(ours::type, field), offsetof(real::type, field), #type "::" #field)
#define SAME_SLOT(method) expect_equal(slot(&ours::method), slot(&real::method), #method)
#define SAME_SLOT_COUNT(type) \
  expect_equal(slot(&Extended<ours::type>::next), slot(&Extended<real::type>::next), #type)

int main() {
  SAME(DataType::kFLOAT);
  SAME(DataType::kHALF);
  SAME(DataType::kINT32);
  SAME(DataType::kINT64);
  SAME(TensorFormat::kLINEAR);
  SAME(PluginFieldType::kINT32);
  SAME(PluginFieldType::kCHAR);
  SAME(PluginFieldType::kINT64);
  SAME(PluginCapabilityType::kCORE);
  SAME(PluginCapabilityType::kBUILD);
  SAME(PluginCapabilityType::kRUNTIME);
  SAME(TensorRTPhase::kBUILD);
  SAME(TensorRTPhase::kRUNTIME);
  SAME(DimensionOperation::kSUB);
  SAME(APILanguage::kCPP);

  SAME_SIZE(Dims);
  SAME_OFFSET(Dims, nbDims);
  SAME_OFFSET(Dims, d);

  SAME_SIZE(PluginTensorDesc);
  SAME_OFFSET(PluginTensorDesc, dims);
  SAME_OFFSET(PluginTensorDesc, type);
  SAME_OFFSET(PluginTensorDesc, format);
  SAME_OFFSET(PluginTensorDesc, scale);

  SAME_SIZE(DynamicPluginTensorDesc);
  SAME_OFFSET(DynamicPluginTensorDesc, desc);
  SAME_OFFSET(DynamicPluginTensorDesc, min);
  SAME_OFFSET(DynamicPluginTensorDesc, max);
  SAME_OFFSET(DynamicPluginTensorDesc, opt);

  SAME_SIZE(PluginField);
  SAME_OFFSET(PluginField, name);
  SAME_OFFSET(PluginField, data);
  SAME_OFFSET(PluginField, type);
  SAME_OFFSET(PluginField, length);

  SAME_SIZE(PluginFieldCollection);
  SAME_OFFSET(PluginFieldCollection, nbFields);
  SAME_OFFSET(PluginFieldCollection, fields);

  SAME_SIZE(InterfaceInfo);
  SAME_OFFSET(InterfaceInfo, kind);
  SAME_OFFSET(InterfaceInfo, major);
  SAME_OFFSET(InterfaceInfo, minor);

  SAME_SIZE(DimsExprs);
  SAME_OFFSET(DimsExprs, nbDims);
  SAME_OFFSET(DimsExprs, d);

  SAME_SLOT_COUNT(IVersionedInterface);
  SAME_SLOT(IVersionedInterface::getAPILanguage);
  SAME_SLOT(IVersionedInterface::getInterfaceInfo);

  SAME_SLOT_COUNT(IPluginV3);
  SAME_SLOT(IPluginV3::getCapabilityInterface);
  SAME_SLOT(IPluginV3::clone);

  SAME_SLOT_COUNT(IPluginV3OneCore);
  SAME_SLOT(IPluginV3OneCore::getPluginName);
  SAME_SLOT(IPluginV3OneCore::getPluginVersion);
  SAME_SLOT(IPluginV3OneCore::getPluginNamespace);

  SAME_SLOT_COUNT(IPluginV3OneBuild);
  SAME_SLOT(IPluginV3OneBuild::configurePlugin);
  SAME_SLOT(IPluginV3OneBuild::getOutputDataTypes);
  SAME_SLOT(IPluginV3OneBuild::getOutputShapes);
  SAME_SLOT(IPluginV3OneBuild::supportsFormatCombination);
  SAME_SLOT(IPluginV3OneBuild::getNbOutputs);
  SAME_SLOT(IPluginV3OneBuild::getWorkspaceSize);
  SAME_SLOT(IPluginV3OneBuild::getValidTactics);
  SAME_SLOT(IPluginV3OneBuild::getNbTactics);
  SAME_SLOT(IPluginV3OneBuild::getTimingCacheID);
  SAME_SLOT(IPluginV3OneBuild::getFormatCombinationLimit);
  SAME_SLOT(IPluginV3OneBuild::getMetadataString);

  SAME_SLOT_COUNT(IPluginV3OneRuntime);
  SAME_SLOT(IPluginV3OneRuntime::setTactic);
  SAME_SLOT(IPluginV3OneRuntime::onShapeChange);
  SAME_SLOT(IPluginV3OneRuntime::enqueue);
  SAME_SLOT(IPluginV3OneRuntime::attachToContext);
  SAME_SLOT(IPluginV3OneRuntime::getFieldsToSerialize);

  SAME_SLOT_COUNT(IPluginCreatorV3One);
  SAME_SLOT(IPluginCreatorV3One::createPlugin);
  SAME_SLOT(IPluginCreatorV3One::getFieldNames);
  SAME_SLOT(IPluginCreatorV3One::getPluginName);
  SAME_SLOT(IPluginCreatorV3One::getPluginVersion);
  SAME_SLOT(IPluginCreatorV3One::getPluginNamespace);

  expect_equal(offsetof(ours::IExprBuilder, mImpl), RealExprBuilder::impl_offset(), "mImpl");
  expect_equal(slot(&ours::VExprBuilder::constant), slot(&real::apiv::VExprBuilder::constant),
               "constant");
  expect_equal(slot(&ours::VExprBuilder::operation), slot(&real::apiv::VExprBuilder::operation),
               "operation");

  using RegisterCreator =
      bool (real::IPluginRegistry::*)(real::IPluginCreatorInterface&, const char*);
  expect_equal(
      NV_TENSORRT_MAJOR == 10 ? ours::kRegisterCreatorSlot10 : ours::kRegisterCreatorSlot11,
      slot(static_cast<RegisterCreator>(&real::IPluginRegistry::registerCreator)),
      "registerCreator");
  return mismatches != 0;
}
