#include <pybind11/functional.h>

#include "bindings/bindings.h"
#include "core/base/available_memory.h"
#include "core/base/string_hashes.h"
#include "core/config/hot_keys.h"
#include "core/lookup/host_table.h"
#include "core/lookup/table_load.h"
#include "core/table/cache_budget.h"
#include "core/table/cache_plan.h"

namespace hotrow {
namespace {

void bind_config(py::module_& module) {
  py::class_<CacheSettings>(module, "CacheSettings")
      .def_readonly("fraction", &CacheSettings::fraction)
      .def_readonly("budget_bytes", &CacheSettings::budget_bytes)
      .def_readonly("adaptive", &CacheSettings::adaptive)
      .def_readonly("start_warm", &CacheSettings::start_warm)
      .def_readonly("processes", &CacheSettings::processes)
      .def_readonly("devices", &CacheSettings::devices)
      .def_property_readonly("index", [](const CacheSettings& self) {
        return kIndexPlacementNames[static_cast<int>(self.index)];
      });
  py::class_<TableConfig>(module, "TableConfig")
      .def_readonly("model", &TableConfig::model)
      .def_readonly("name", &TableConfig::name)
      .def_readonly("path", &TableConfig::path)
      .def_readonly("table_id", &TableConfig::table_id)
      .def_readonly("served_as", &TableConfig::served_as)
      .def_readonly("url", &TableConfig::url)
      .def_property_readonly("is_tiered", &TableConfig::is_tiered)
      .def_property_readonly("needs_store", &TableConfig::needs_store)
      .def_readonly("folder", &TableConfig::folder)
      .def_readonly("default_value", &TableConfig::default_value)
      .def_readonly("keys_are_32_bit", &TableConfig::keys_are_32_bit)
      .def_readonly("cache", &TableConfig::cache)
      .def_property_readonly("width", [](const TableConfig& self) { return self.format.width; })
      .def_property_readonly("storage", [](const TableConfig& self) {
        return kStorageNames[static_cast<int>(self.format.storage)];
      });
  module.def("read_config", &read_config);
  module.def("find_table", &find_table);
  module.def("store_socket", &store_socket);

  py::class_<CachePlan>(module, "CachePlan")
      .def_readonly("capacity", &CachePlan::capacity)
      .def_readonly("index_on_host", &CachePlan::index_on_host)
      .def_readonly("row_bytes", &CachePlan::row_bytes)
      .def_readonly("warm_rows", &CachePlan::warm_rows)
      .def_property_readonly("warm_bytes", &CachePlan::warm_bytes)
      .def_property_readonly("index_bytes", &CachePlan::index_bytes)
      .def_property_readonly("total_bytes", &CachePlan::total_bytes);
  module.def("plan_cache", &plan_cache);
  module.def("with_cached_share", [](TableConfig config, const std::vector<uint64_t>& model_rows) {
    config.cache.fraction = cached_share(config, model_rows);
    return config;
  });

  py::class_<TableShape>(module, "TableShape")
      .def_readonly("rows", &TableShape::rows)
      .def_readonly("spare_rows", &TableShape::spare_rows)
      .def_readonly("is_direct", &TableShape::is_direct)
      .def_property_readonly("bytes", &TableShape::bytes);
  module.def("shape_table",
             [](const TableConfig& config, uint64_t rows) { return shape_table(config, rows); });
  module.def("available_memory", &available_memory);
  module.def("shape_of_files", &shape_of_files, WithoutGil());
}

Array<float> lookup(const HostTable& table, const Array<int64_t>& keys, float default_value,
                    const Pooling& pooling) {
  const bool pooled = pooling.combiner != Combiner::kNone;
  Array<float> out({pooled ? pooling.bags : keys.size(), py::ssize_t{table.format().width}});
  float* values = out.mutable_data();
  {
    const GilRelease unlocked;
    if (pooled) {
      table.pool(keys.data(), keys.size(), pooling, default_value, values);
    } else {
      table.lookup(keys.data(), keys.size(), default_value, values);
    }
  }
  return out;
}

}  // namespace

void bind_host(py::module_& module) {
  bind_config(module);

  py::enum_<Combiner>(module, "Combiner")
      .value("sum", Combiner::kSum)
      .value("mean", Combiner::kMean)
      .value("sqrtn", Combiner::kSqrtn);
  py::class_<Pooling>(module, "Pooling")
      .def(py::init())
      .def(py::init([](Combiner combiner, int64_t bags, uintptr_t offsets, uintptr_t weights,
                       std::optional<int64_t> padding_key) {
        return Pooling{combiner, padding_key.has_value(),   padding_key.value_or(0),
                       bags,     address<int64_t>(offsets), address<float>(weights)};
      }));

  py::class_<HostTable, std::shared_ptr<HostTable>>(module, "HostTable")
      .def_static("open", &HostTable::open, WithoutGil())
      .def("lookup", &lookup, py::arg("keys"), py::arg("default_value"), py::arg("pooling"))
      .def("check_not_stale", &HostTable::check_not_stale)
      .def("needs_reload", &HostTable::needs_reload)
      .def_property_readonly(
          "obstacle",
          [](const HostTable& self) { return kObstacleNames[static_cast<int>(self.obstacle())]; })
      .def_property_readonly("digest", &HostTable::digest)
      .def_property_readonly("row_count", &HostTable::row_count)
      .def_property_readonly("duplicate_keys", &HostTable::duplicate_keys)
      .def_property_readonly("version", &HostTable::version)
      .def_property_readonly("index_bytes",
                             [](const HostTable& self) { return self.shape().index_bytes(); })
      .def_property_readonly("bytes", [](const HostTable& self) { return self.segment().bytes(); });

  module.def("farmhash",
             [](std::string_view text) { return static_cast<int64_t>(farmhash(text)); });
  module.def("read_hot_keys", [](const std::string& folder) -> std::optional<Array<int64_t>> {
    if (const auto keys = read_hot_keys(folder)) return to_array(*keys);
    return std::nullopt;
  });
  module.def("write_hot_keys", [](const std::string& folder, const Array<int64_t>& keys) {
    write_hot_keys(folder, {keys.data(), keys.data() + keys.size()});
  });
}

}  // namespace hotrow
