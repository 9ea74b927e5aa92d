#include "bindings/bindings.h"
#include "core/base/checksum.h"
#include "core/config/config.h"
#include "core/updates/follower_status.h"
#include "core/updates/update_log.h"

namespace hotrow {
namespace {

// Fails as loading these rows would.
void check_rows(const TableConfig& config, const Array<int64_t>& keys, const Array<float>& rows) {
  const GilRelease unlocked;
  if (config.format.storage == Storage::kFp32) return;
  std::vector<std::byte> row(config.format.bytes());
  for (py::ssize_t i = 0; i < keys.size(); ++i) {
    if (!encode_row(config.format, rows.data(i), row.data())) {
      fail_to_encode(config.format, concat("key ", keys.at(i)));
    }
  }
}

}  // namespace

void bind_updates(py::module_& module) {
  py::class_<LogRecord>(module, "LogRecord")
      .def_readonly("version", &LogRecord::version)
      .def_readonly("upserts", &LogRecord::upserts)
      .def_readonly("deletes", &LogRecord::deletes)
      .def_readonly("start", &LogRecord::start)
      .def_readonly("end", &LogRecord::end)
      .def_property_readonly("note_offset", &LogRecord::note_offset)
      .def_property_readonly("keys_offset", &LogRecord::keys_offset)
      .def_property_readonly("rows_offset", &LogRecord::rows_offset);
  py::class_<UpdateLog>(module, "UpdateLog")
      .def_static("open", &UpdateLog::open, WithoutGil())
      .def("read_new", &UpdateLog::read_new, WithoutGil())
      .def("check_tail", &UpdateLog::check_tail, WithoutGil())
      .def("check", &UpdateLog::check, WithoutGil())
      .def_property_readonly("descriptor",
                             [](const UpdateLog& self) { return self.file().descriptor(); })
      .def_property_readonly("is_current",
                             [](const UpdateLog& self) { return self.file().is_still_at_path(); })
      .def_property_readonly("lineage", &UpdateLog::lineage)
      .def_property_readonly("end", &UpdateLog::end);
  module.def("fingerprint_files", &fingerprint_files, WithoutGil());
  module.def("check_rows", &check_rows);
  module.def("crc32c", [](const Array<uint8_t>& bytes, uint32_t so_far) {
    const GilRelease unlocked;
    return crc32c(bytes.data(), bytes.size(), so_far);
  });

  py::class_<FollowerStatus>(module, "FollowerStatus")
      .def_readonly("version", &FollowerStatus::version)
      .def_readonly("room", &FollowerStatus::room)
      .def_property_readonly("obstacle", [](const FollowerStatus& self) {
        return kObstacleNames[static_cast<int>(self.obstacle)];
      });
  module.def("read_statuses", &read_statuses);
}

}  // namespace hotrow
