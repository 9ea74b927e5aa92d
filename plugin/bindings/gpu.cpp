#include "bindings/bindings.h"
#include "cuda/lookup/interaction.h"
#include "cuda/lookup/miss_buffer.h"
#include "cuda/lookup/plain_gather.h"

namespace hotrow {
namespace {

Stream as_stream(uintptr_t handle) { return address<CUstream_st>(handle); }

void bind_buffer(py::module_& module) {
  py::class_<DeviceBuffer>(module, "DeviceBuffer")
      .def(py::init([](int device, uint64_t bytes) {
             return std::make_unique<DeviceBuffer>(device, bytes, "Use a smaller batch");
           }),
           WithoutGil())
      .def_property_readonly("bytes", &DeviceBuffer::bytes)
      .def_property_readonly(
          "address",
          [](const DeviceBuffer& self) { return reinterpret_cast<uintptr_t>(self.data()); })
      .def(
          "upload",
          [](const DeviceBuffer& self, uintptr_t from, uint64_t bytes, uintptr_t stream) {
            self.upload(address(from), bytes, as_stream(stream));
          },
          WithoutGil())
      .def(
          "download",
          [](const DeviceBuffer& self, uintptr_t to, uint64_t bytes, uintptr_t stream) {
            self.download(address(to), bytes, as_stream(stream));
          },
          WithoutGil());
}

void bind_cache(py::module_& module) {
  py::class_<CacheCounters>(module, "CacheCounters")
      .def_readonly("hits", &CacheCounters::hits)
      .def_readonly("misses", &CacheCounters::misses)
      .def_readonly("absent", &CacheCounters::absent)
      .def_readonly("admissions", &CacheCounters::admissions)
      .def_readonly("evictions", &CacheCounters::evictions);
  py::class_<Cache, std::shared_ptr<Cache>>(module, "Cache")
      .def_static("open", &Cache::open, py::arg(), py::arg(), py::arg(), py::arg("partition") = 0,
                  WithoutGil())
      .def_property_readonly("plan", &Cache::plan)
      .def("counters", &Cache::counters, WithoutGil())
      .def("prefetch",
           [](Cache& self, const Array<int64_t>& keys) {
             const GilRelease unlocked;
             self.prefetch(keys.data(), keys.size());
           })
      .def("hot_keys", [](Cache& self) {
        std::vector<int64_t> keys;
        {
          const GilRelease unlocked;
          keys = self.hot_keys();
        }
        return to_array(keys);
      });
}

void bind_lookups(py::module_& module) {
  py::class_<LookupRequest>(module, "LookupRequest")
      .def(py::init([](const Cache& cache, uintptr_t keys, bool keys_are_int64, int64_t count,
                       uintptr_t out, bool out_is_fp16, const Pooling& pooling,
                       uintptr_t live_samples, int64_t keys_per_sample, int64_t key_stride,
                       int64_t negative_offset, int64_t out_stride, uintptr_t fp8_scale) {
             return LookupRequest{&cache,
                                  address(keys),
                                  keys_are_int64,
                                  count,
                                  address(out),
                                  out_is_fp16,
                                  pooling,
                                  address<int32_t>(live_samples),
                                  keys_per_sample,
                                  key_stride,
                                  negative_offset,
                                  out_stride,
                                  address(fp8_scale)};
           }),
           py::arg(), py::arg(), py::arg(), py::arg(), py::arg(), py::arg(), py::arg(), py::arg(),
           py::arg(), py::arg("key_stride") = 1, py::arg("negative_offset") = 0,
           py::arg("out_stride") = 0, py::arg("fp8_scale") = 0, py::keep_alive<1, 2>());
  py::class_<MissBuffer>(module, "MissBuffer")
      .def(py::init<uint64_t>(), py::arg("smallest_table_bytes") = MissBuffer::kSmallestTableBytes)
      .def_property_readonly("bytes", &MissBuffer::bytes);
  module.def(
      "lookup_many_async",
      [](const std::vector<LookupRequest>& requests, uintptr_t stream, MissBuffer* misses) {
        if (misses) misses->reserve(requests.data(), requests.size());
        lookup_async(requests.data(), requests.size(), as_stream(stream), misses);
      },
      py::arg(), py::arg(), py::arg("misses") = nullptr);
  // The common case, without the cost of building a request in Python.
  module.def("lookup_async", [](const Cache& cache, uintptr_t keys, bool keys_are_int64,
                                int64_t count, uintptr_t out, bool out_is_fp16, uintptr_t stream) {
    const LookupRequest request{
        &cache, address(keys), keys_are_int64, count, address(out), out_is_fp16, {}};
    lookup_async(&request, 1, as_stream(stream));
  });
  module.def("plain_gather_async", [](const Cache& cache, uintptr_t gpu_rows, int64_t gpu_row_count,
                                      uintptr_t positions, int64_t count, uintptr_t out,
                                      uintptr_t stream) {
    plain_gather_async(cache, address(gpu_rows), gpu_row_count, address<int64_t>(positions), count,
                       address(out), as_stream(stream));
  });

  py::class_<Interaction>(module, "Interaction")
      .def(py::init<std::shared_ptr<Cache>, int, const std::vector<int32_t>&, bool>())
      .def("run_async", [](const Interaction& self, uintptr_t keys, bool keys_are_int64,
                           uintptr_t dense, uintptr_t out, bool is_fp16, int64_t samples,
                           uintptr_t live_samples, uintptr_t stream) {
        self.run_async({address(keys), keys_are_int64, address(dense), address(out), is_fp16,
                        samples, address<int32_t>(live_samples)},
                       as_stream(stream));
      });
}

}  // namespace

void bind_gpu(py::module_& module) {
  module.def("gpu_fault", &gpu_fault);
  module.def("why_no_gpu", &why_no_gpu, WithoutGil());
  module.def("cuda_version", &cuda_version);
  module.def("cuda_architectures", &cuda_architectures);
  module.def("exchange_device", &exchange_device, WithoutGil());
  module.def("synchronize", [](uintptr_t stream) { synchronize(as_stream(stream)); }, WithoutGil());
  module.def(
      "download",
      [](uintptr_t to, uintptr_t from, uint64_t bytes, uintptr_t stream) {
        copy_and_wait(address(to), address(from), bytes, as_stream(stream));
      },
      WithoutGil());
  bind_buffer(module);
  bind_cache(module);
  bind_lookups(module);
}

}  // namespace hotrow
