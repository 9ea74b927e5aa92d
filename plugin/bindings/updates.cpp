#include "bindings/bindings.h"
#include "core/base/checksum.h"
#include "core/table/table_digest.h"
#include "core/updates/follower_status.h"
#include "core/updates/replay.h"
#include "core/updates/row_check.h"

namespace hotrow {
namespace {

py::tuple replay_as_arrays(const UpdateLog& log, const std::vector<LogRecord>& records) {
  NetChange net;
  {
    const GilRelease unlocked;
    net = replay(log, records, false);
  }
  return py::make_tuple(to_array(net.keys), to_array(net.deleted), to_array(net.row_offsets));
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
      .def("check_is_for", &UpdateLog::check_is_for)
      .def("replay", &replay_as_arrays)
      .def_property_readonly("table_digest", &UpdateLog::table_digest)
      .def_property_readonly("descriptor",
                             [](const UpdateLog& self) { return self.file().descriptor(); })
      .def_property_readonly("is_current",
                             [](const UpdateLog& self) { return self.file().is_still_at_path(); })
      .def_property_readonly("lineage", &UpdateLog::lineage)
      .def_property_readonly("end", &UpdateLog::end);
  module.def("sample_checksum", &sample_checksum, WithoutGil());
  module.def("check_rows",
             [](const TableConfig& config, const Array<int64_t>& keys, const Array<float>& rows) {
               const GilRelease unlocked;
               check_rows(config, keys.data(), rows.data(), keys.size());
             });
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
  py::class_<StatusLock>(module, "StatusLock")
      .def(py::init<std::string>())
      .def("post_refusal", &StatusLock::post_refusal)
      .def("withdraw", &StatusLock::withdraw);
  module.def("read_statuses", &read_statuses);
  module.def("has_refusal", &has_refusal);
}

}  // namespace hotrow
