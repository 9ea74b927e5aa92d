#include "bindings/bindings.h"
#include "core/base/checksum.h"
#include "core/lookup/read_transaction.h"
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

// Stands for weights that Python keeps. It has expired once no request can get them any more.
struct WeightsToken {
  std::shared_ptr<const void> offered = std::make_shared<char>();
  std::weak_ptr<const void> in_use = offered;
};

// A ReleaseFollower for a runtime that is written in Python. Its thread never needs the GIL.
class PythonFollower {
 public:
  PythonFollower(const std::string& config_path, std::vector<std::shared_ptr<HostTable>> tables,
                 const std::string& weights, bool takes_offers, bool is_reloaded, bool is_draft) {
    WeightsSource source{{weights, nullptr}, {}, {}, is_reloaded, is_draft};
    source.first.loaded = tokens_[weights].offered;
    if (takes_offers) source.load = [this](const std::string& id) { return load(id); };
    follower_.emplace(config_path, std::move(tables), std::move(source));
  }

  ReleaseFollower& follower() { return *follower_; }

  // Replaces the previous offer. Returns the ids of all the weights that Python must still keep.
  std::vector<std::string> offer(const std::string& id, const std::string& failure) {
    const std::lock_guard lock(mutex_);
    offered_id_ = id;
    failure_ = failure;
    WeightsToken& token = tokens_[id];
    if (!(token.offered = token.in_use.lock())) token = {};
    std::vector<std::string> kept;
    for (auto each = tokens_.begin(); each != tokens_.end();) {
      if (each->first != id) each->second.offered.reset();
      if (each->second.in_use.expired()) {
        each = tokens_.erase(each);
      } else {
        kept.push_back(each++->first);
      }
    }
    return kept;
  }

 private:
  std::shared_ptr<const void> load(const std::string& id) {
    const std::lock_guard lock(mutex_);
    if (id != offered_id_) return nullptr;
    if (!failure_.empty()) fail(failure_);
    return tokens_.at(id).offered;
  }

  std::mutex mutex_;
  std::map<std::string, WeightsToken> tokens_;
  std::optional<std::string> offered_id_;
  std::string failure_;
  std::optional<ReleaseFollower> follower_;
};

void bind_releases(py::module_& module) {
  py::class_<PythonFollower>(module, "ReleaseFollower")
      .def(py::init<const std::string&, std::vector<std::shared_ptr<HostTable>>, const std::string&,
                    bool, bool, bool>())
      .def("offer", &PythonFollower::offer);
  py::class_<ReadTransaction>(module, "ReadTransaction")
      .def(py::init([](PythonFollower& model, bool uses_gpu) {
             return std::make_unique<ReadTransaction>(model.follower(), uses_gpu);
           }),
           py::keep_alive<1, 2>())
      .def(
          "begin", [](ReadTransaction& self) { return self.begin().id; }, WithoutGil())
      .def("finish", &ReadTransaction::finish);
  py::class_<ModelProgress>(module, "ModelProgress")
      .def_readonly("version", &ModelProgress::version)
      .def_readonly("time", &ModelProgress::time)
      .def_readonly("lag_seconds", &ModelProgress::lag_seconds);
  module.def("model_progress", &model_progress);
}

}  // namespace

void bind_updates(py::module_& module) {
  bind_releases(module);
  py::class_<LogRecord>(module, "LogRecord")
      .def_readonly("version", &LogRecord::version)
      .def_readonly("upserts", &LogRecord::upserts)
      .def_readonly("deletes", &LogRecord::deletes)
      .def_readonly("start", &LogRecord::start)
      .def_readonly("end", &LogRecord::end)
      .def_property_readonly("header",
                             [](const LogRecord& self) {
                               const RecordHeader& header = self;
                               return py::bytes(reinterpret_cast<const char*>(&header),
                                                sizeof header);
                             })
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
