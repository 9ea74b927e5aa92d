// Takes the plugins through their life as TensorRT would: create, serialise, deserialise, attach,
// enqueue, capture. Usage: drive_plugin LIBRARY CONFIG TABLE_FOLDER WIDTH DEFAULT (cpu|gpu)
#include <cuda_fp16.h>
#include <dlfcn.h>

#include <cmath>
#include <cstdio>
#include <cstdlib>
#include <deque>
#include <fstream>
#include <map>
#include <memory>
#include <random>
#include <string>
#include <vector>

#ifdef WITH_TENSORRT_HEADERS
#include <NvInfer.h>
using namespace nvinfer1;
#else
#include "tensorrt/abi.h"
using namespace hotrow::trt;
#endif

#define REQUIRE(condition)                              \
  if (!(condition)) {                                   \
    std::printf("line %d: %s\n", __LINE__, #condition); \
    std::exit(1);                                       \
  }

namespace {

constexpr int kBatch = 50, kSlots = 26, kReplays = 200;
using Plugin = std::unique_ptr<IPluginV3>;

template <typename T>
std::vector<T> read_file(const std::string& path) {
  std::ifstream file(path, std::ios::binary | std::ios::ate);
  std::vector<T> values(file.tellg() / sizeof(T));
  file.seekg(0).read(reinterpret_cast<char*>(values.data()), values.size() * sizeof(T));
  return values;
}

struct Reference {
  Reference(const std::string& folder, int width, float default_value)
      : keys(read_file<int64_t>(folder + "/key")),
        values(read_file<float>(folder + "/emb_vector")),
        width(width),
        default_value(default_value) {
    for (size_t row = 0; row < keys.size(); ++row) rows[keys[row]] = row;
  }

  float at(int64_t key, int column) const {
    return rows.count(key) ? values[rows.at(key) * width + column] : default_value;
  }

  std::vector<int64_t> keys;
  std::vector<float> values;
  std::map<int64_t, size_t> rows;
  int width;
  float default_value;
};

IPluginV3OneRuntime& runtime_of(const Plugin& plugin) {
  return *static_cast<IPluginV3OneRuntime*>(
      plugin->getCapabilityInterface(PluginCapabilityType::kRUNTIME));
}

// The bytes outlive the plugin that wrote them and nothing else does, as with an engine.
Plugin through_an_engine(IPluginCreatorV3One& creator, std::vector<PluginField> attributes) {
  PluginFieldCollection given{static_cast<int32_t>(attributes.size()), attributes.data()};
  Plugin built(creator.createPlugin("layer", &given, TensorRTPhase::kBUILD));
  REQUIRE(built);
  built.reset(built->clone());
  const PluginFieldCollection* written = runtime_of(built).getFieldsToSerialize();
  std::deque<std::string> bytes;
  std::vector<PluginField> stored;
  for (int i = 0; i < written->nbFields; ++i) {
    const PluginField& field = written->fields[i];
    const size_t size = field.length * (field.type == PluginFieldType::kCHAR ? 1 : 4);
    const char* name = bytes.emplace_back(field.name).c_str();
    const char* data = bytes.emplace_back(static_cast<const char*>(field.data), size).data();
    stored.push_back({name, data, field.type, field.length});
  }
  built.reset();
  PluginFieldCollection read{static_cast<int32_t>(stored.size()), stored.data()};
  Plugin loaded(creator.createPlugin("layer", &read, TensorRTPhase::kRUNTIME));
  REQUIRE(loaded);
  return loaded;
}

PluginTensorDesc tensor(DataType type, std::vector<int64_t> shape) {
  PluginTensorDesc description{};
  description.type = type;
  for (const int64_t size : shape) description.dims.d[description.dims.nbDims++] = size;
  return description;
}

template <typename T>
T* on_gpu(const std::vector<T>& values) {
  T* address;
  REQUIRE(cudaMalloc(&address, values.size() * sizeof(T)) == cudaSuccess);
  REQUIRE(cudaMemcpy(address, values.data(), values.size() * sizeof(T), cudaMemcpyDefault) ==
          cudaSuccess);
  return address;
}

// Enqueues once directly, and then replays a capture with keys from all over the table, most of
// which the cache cannot hold. The interaction's dense vectors are ones, and its columns are the
// rows' sums.
template <typename Key>
void run(const Plugin& loaded, const Reference& table, bool is_interaction) {
  const Plugin attached(runtime_of(loaded).attachToContext(nullptr));
  REQUIRE(attached);
  IPluginV3OneRuntime& runtime = runtime_of(attached);
  const int per_key = is_interaction ? 1 : table.width;
  const PluginTensorDesc in[] = {
      tensor(sizeof(Key) == 8 ? DataType::kINT64 : DataType::kINT32, {kBatch, kSlots}),
      tensor(DataType::kFLOAT, {kBatch, table.width})};
  const PluginTensorDesc out = is_interaction
                                   ? tensor(DataType::kFLOAT, {kBatch, kSlots})
                                   : tensor(DataType::kFLOAT, {kBatch, kSlots, table.width});
  REQUIRE(runtime.onShapeChange(in, is_interaction ? 2 : 1, &out, 1) == 0);

  std::vector<Key> keys(kBatch * kSlots);
  std::vector<float> found(keys.size() * per_key);
  void* inputs[] = {on_gpu(keys), on_gpu(std::vector<float>(kBatch * table.width, 1))};
  void* outputs[] = {on_gpu(found)};
  cudaStream_t stream;
  cudaGraph_t graph;
  cudaGraphExec_t replayable;
  REQUIRE(cudaStreamCreate(&stream) == cudaSuccess);
  REQUIRE(cudaStreamBeginCapture(stream, cudaStreamCaptureModeGlobal) == cudaSuccess);
  REQUIRE(runtime.enqueue(in, &out, inputs, outputs, nullptr, stream) == 0);
  REQUIRE(cudaStreamEndCapture(stream, &graph) == cudaSuccess);
  REQUIRE(cudaGraphInstantiate(&replayable, graph) == cudaSuccess);

  std::mt19937 random;
  for (int call = 0; call <= kReplays; ++call) {
    for (Key& key : keys) key = table.keys[random() % table.keys.size()] + (random() % 10 == 0);
    cudaMemcpyAsync(inputs[0], keys.data(), keys.size() * sizeof(Key), cudaMemcpyDefault, stream);
    cudaMemsetAsync(outputs[0], 0xFF, found.size() * sizeof(float), stream);
    REQUIRE(call == kReplays ? runtime.enqueue(in, &out, inputs, outputs, nullptr, stream) == 0
                             : cudaGraphLaunch(replayable, stream) == cudaSuccess);
    cudaMemcpyAsync(found.data(), outputs[0], found.size() * sizeof(float), cudaMemcpyDefault,
                    stream);
    REQUIRE(cudaStreamSynchronize(stream) == cudaSuccess);
    for (size_t i = 0; i < keys.size(); ++i) {
      double sum = 0;
      for (int column = 0; column < table.width; ++column) {
        sum += table.at(keys[i], column);
        REQUIRE(is_interaction || found[i * per_key + column] == table.at(keys[i], column));
      }
      REQUIRE(!is_interaction || std::abs(found[i] - sum) < 1e-4);
    }
  }
}

// Version 2 of HPS_TRT, giving FP16: plain rows of int32 keys that count from the end, a mean over
// the keys' last axis, and a weighted sum between offsets.
void run_several(IPluginCreatorV3One& creator, const std::string& config, const Reference& table) {
  const int32_t ids[] = {0, 0, 0}, widths[] = {table.width, table.width, table.width};
  const int32_t combiners[] = {0, 2, 1}, last_only[] = {0, 0, 1}, shifts[] = {100, 0, 0}, fp16 = 10;
  const auto list = [](const char* name, const int32_t* values) {
    return PluginField{name, values, PluginFieldType::kINT32, 3};
  };
  const Plugin loaded = through_an_engine(
      creator, {{"ps_config_file", config.data(), PluginFieldType::kCHAR, int32_t(config.size())},
                {"model_name", "m", PluginFieldType::kCHAR, 1},
                {"output_type", &fp16, PluginFieldType::kINT32, 1},
                list("table_id", ids),
                list("emb_vec_size", widths),
                list("combiner", combiners),
                list("has_offsets", last_only),
                list("has_weights", last_only),
                list("negative_offset", shifts)});
  const Plugin attached(runtime_of(loaded).attachToContext(nullptr));
  REQUIRE(attached);

  const std::vector<int32_t> narrow = {-2, 4, 7, -100, 1998, 0};
  const std::vector<int64_t> keys = {2, -4, int64_t{5} << 33, 3, 8, 8}, offsets = {0, 1, 1, 6};
  const std::vector<float> weights = {2, 1, 0.5, 0, -1, 3};
  PluginTensorDesc in[] = {tensor(DataType::kINT32, {1, 2, 3}), tensor(DataType::kINT64, {2, 3}),
                           tensor(DataType::kINT64, {6}), tensor(DataType::kINT64, {4}),
                           tensor(DataType::kFLOAT, {6})};
  const PluginTensorDesc out[] = {tensor(DataType::kHALF, {1, 2, 3, table.width}),
                                  tensor(DataType::kHALF, {2, table.width}),
                                  tensor(DataType::kHALF, {3, table.width})};
  std::vector<__half> found(11 * table.width, __float2half(NAN));
  __half* rows = on_gpu(found);
  void* inputs[] = {on_gpu(narrow), on_gpu(keys), on_gpu(keys), on_gpu(offsets), on_gpu(weights)};
  void* outputs[] = {rows, rows + 6 * table.width, rows + 8 * table.width};
  REQUIRE(runtime_of(attached).onShapeChange(in, 5, out, 3) == 0);
  REQUIRE(runtime_of(attached).enqueue(in, out, inputs, outputs, nullptr, nullptr) == 0);
  REQUIRE(cudaMemcpy(found.data(), rows, found.size() * 2, cudaMemcpyDefault) == cudaSuccess);
  for (int column = 0; column < table.width; ++column) {
    std::vector<float> expected(11);
    for (int i = 0; i < 6; ++i) {
      expected[i] = table.at(narrow[i] + (narrow[i] < 0 ? 100 : 0), column);
      expected[6 + i / 3] += table.at(keys[i], column) / 3;
      expected[i == 0 ? 8 : 10] += table.at(keys[i], column) * weights[i];
    }
    for (int row = 0; row < 11; ++row) {
      REQUIRE(std::abs(__half2float(found[row * table.width + column]) - expected[row]) < 1e-2);
    }
  }
  in[4] = tensor(DataType::kFLOAT, {5});
  REQUIRE(runtime_of(attached).enqueue(in, out, inputs, outputs, nullptr, nullptr) != 0);
}

}  // namespace

int main(int argc, char** argv) {
  REQUIRE(argc == 7);
  void* library = dlopen(argv[1], RTLD_NOW | RTLD_LOCAL);
  REQUIRE(library);
  using GetCreators = IPluginCreatorInterface* const* (*)(int32_t&);
  int32_t count = 0;
  const auto creators = reinterpret_cast<GetCreators>(dlsym(library, "getCreators"))(count);
  REQUIRE(count == 3);

  const std::string config = argv[2];
  const Reference table(argv[3], std::atoi(argv[4]), std::atof(argv[5]));
  const int32_t table_id = 0;
  std::vector<int32_t> columns;
  for (int slot = 1; slot <= kSlots; ++slot) columns.push_back(slot);
  for (int i = 0; i < 2; ++i) {
    auto& creator = *static_cast<IPluginCreatorV3One*>(creators[i]);
    const bool is_interaction = i == 1;
    REQUIRE(creator.getPluginName() == std::string(is_interaction ? "HPS_DOT_TRT" : "HPS_TRT"));
    const Plugin loaded = through_an_engine(
        creator, {{"ps_config_file", config.data(), PluginFieldType::kCHAR, int32_t(config.size())},
                  {"model_name", "m", PluginFieldType::kCHAR, 2},
                  {"table_id", &table_id, PluginFieldType::kINT32, 1},
                  {"emb_vec_size", &table.width, PluginFieldType::kINT32, 1},
                  {"columns", columns.data(), PluginFieldType::kINT32, kSlots}});
    if (argv[6] == std::string("gpu")) {
      run<int64_t>(loaded, table, is_interaction);
      run<int32_t>(loaded, table, is_interaction);
    } else {
      const PluginTensorDesc none{};
      REQUIRE(!runtime_of(loaded).attachToContext(nullptr));
      REQUIRE(runtime_of(loaded).enqueue(&none, &none, nullptr, nullptr, nullptr, nullptr) != 0);
    }
  }
  if (argv[6] == std::string("gpu")) {
    run_several(*static_cast<IPluginCreatorV3One*>(creators[2]), config, table);
    // The tables and their caches went with their last plugin.
    std::ifstream maps("/proc/self/maps");
    for (std::string line; std::getline(maps, line);)
      REQUIRE(line.find("memfd:hotrow") == line.npos);
  }
  std::puts("passed");
}
