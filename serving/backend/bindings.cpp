// The executor as a Python module, for `hotrow.load`.
#include "bindings/bindings.h"

#include <condition_variable>
#include <cstring>
#include <mutex>

#include "backend/executor/model.h"

namespace hotrow::executor {
namespace {

// Lends each calling thread a worker. Workers are made as they are needed, up to a limit.
class WorkerPool {
 public:
  using Lease = std::unique_ptr<Worker, std::function<void(Worker*)>>;

  WorkerPool(const Model& model, int device, size_t limit)
      : model_(model), device_(device), limit_(limit) {
    idle_.push_back(all_.emplace_back(model.new_worker(device)).get());
  }

  Lease borrow() {
    std::unique_lock lock(mutex_);
    if (idle_.empty() && all_.size() < limit_) {
      idle_.push_back(all_.emplace_back(model_.new_worker(device_)).get());
    }
    returned_.wait(lock, [&] { return !idle_.empty(); });
    Worker* worker = idle_.back();
    idle_.pop_back();
    return Lease(worker, [this](Worker* lent) {
      const std::lock_guard returning(mutex_);
      idle_.push_back(lent);
      returned_.notify_one();
    });
  }

 private:
  const Model& model_;
  const int device_;
  const size_t limit_;
  std::mutex mutex_;
  std::condition_variable returned_;
  std::vector<std::unique_ptr<Worker>> all_;
  std::vector<Worker*> idle_;
};

struct Column {
  py::str name;
  py::dtype dtype;
};

std::vector<Column> columns_of(const std::vector<TensorSpec>& specs) {
  std::vector<Column> columns;
  for (const TensorSpec& spec : specs) {
    columns.push_back({spec.name, py::dtype(name_of(spec.type))});
  }
  return columns;
}

class Executor {
 public:
  // `reply_type` is a kind of dict that has a `version`.
  Executor(const std::string& text, std::string graph, std::string weights,
           const std::string& prepared_folder,
           const std::vector<std::pair<TableConfig, std::shared_ptr<HostTable>>>& given, int device,
           size_t workers, py::object reply_type)
      : reply_type_(std::move(reply_type)) {
    {
      const GilRelease unlocked;
      Tables tables;
      for (const auto& [config, host] : given) tables.push_back({config, host});
      Program program = Program::parse(text);
      program.prepared_folder = prepared_folder;
      model_ = Model::open(std::move(program), {std::move(graph), std::move(weights)},
                           std::move(tables), {device});
      pool_ = std::make_unique<WorkerPool>(*model_, device, workers);
    }
    inputs_ = columns_of(model_->program().inputs);
    outputs_ = columns_of(model_->program().outputs);
  }

  // Returns each request's outputs. Returns None unless each request is a dict of contiguous arrays
  // with exactly the model's names and types. Checking that here is many times faster than
  // converting them in Python.
  py::object run(const py::list& given) {
    std::vector<py::array> arrays;  // They keep the data alive while the GIL is released.
    arrays.reserve(given.size() * inputs_.size());
    std::vector<Request> requests = std::move(spare_requests_);
    requests.resize(given.size());
    std::vector<int64_t> sizes(requests.size());
    for (size_t i = 0; i < requests.size(); ++i) {
      if (!take_arrays(given[i], arrays, requests[i])) return py::none();
      sizes[i] = model_->check(requests[i]);
    }
    py::list replies;
    for (size_t next = 0; next < requests.size();) {
      Batch batch{&requests[next]};
      for (int64_t size = sizes[next++]; next < requests.size();
           batch.push_back(&requests[next++])) {
        size += sizes[next];
        if (size > model_->program().max_size || !model_->can_join(*batch[0], requests[next]))
          break;
      }
      WorkerPool::Lease worker;
      std::vector<Tensors> results;
      {
        const GilRelease unlocked;
        worker = pool_->borrow();
        results = worker->run(batch);
      }
      for (const Tensors& outputs : results) replies.append(copy_out(outputs, worker->version()));
    }
    spare_requests_ = std::move(requests);
    return std::move(replies);
  }

 private:
  py::dict copy_out(const Tensors& results, std::optional<uint64_t> version) const {
    const auto outputs = py::reinterpret_steal<py::dict>(reply_type_().release());
    outputs.attr(version_name_) = version;
    for (size_t i = 0; i < results.size(); ++i) {
      const Tensor& result = results[i];
      const bool is_as_declared = result.type == model_->program().outputs[i].type;
      py::array array(is_as_declared ? outputs_[i].dtype : py::dtype(name_of(result.type)),
                      result.shape);
      if (array.nbytes() > 0) std::memcpy(array.mutable_data(), result.data, array.nbytes());
      outputs[outputs_[i].name] = array;
    }
    return outputs;
  }

  bool take_arrays(const py::object& inputs, std::vector<py::array>& arrays,
                   Request& request) const {
    if (!PyDict_CheckExact(inputs.ptr()) || py::len(inputs) != inputs_.size()) return false;
    request.resize(inputs_.size());
    Input* input = request.data();
    for (const Column& column : inputs_) {
      const py::handle value = PyDict_GetItem(inputs.ptr(), column.name.ptr());
      if (!value || !py::isinstance<py::array>(value)) return false;
      const py::array& array = arrays.emplace_back(py::reinterpret_borrow<py::array>(value));
      const bool has_type = array.dtype().is(column.dtype) || array.dtype().equal(column.dtype);
      if (!has_type || !(array.flags() & py::array::c_style)) return false;
      const Input::Part whole{static_cast<const std::byte*>(array.data()),
                              static_cast<size_t>(array.nbytes())};
      input->shape.assign(array.shape(), array.shape() + array.ndim());
      input++->parts = {whole};
    }
    return true;
  }

  const py::object reply_type_;
  const py::str version_name_ = "version";
  std::unique_ptr<Model> model_;
  std::unique_ptr<WorkerPool> pool_;
  std::vector<Column> inputs_, outputs_;
  // The last call's requests, whose allocations the next call reuses. The GIL guards them.
  std::vector<Request> spare_requests_;
};

void raise_as(const char* name, const std::exception& error) {
  py::set_error(py::module_::import("hotrow.plugin._native").attr(name), error.what());
}

void translate(std::exception_ptr exception) {
  try {
    std::rethrow_exception(exception);
  } catch (const StoreError& error) {
    raise_as("StoreError", error);
  } catch (const DeviceError& error) {
    raise_as("DeviceError", error);
  } catch (const py::builtin_exception&) {
    throw;
  } catch (const std::runtime_error& error) {
    raise_as("NativeError", error);
  }
}

}  // namespace

void bind_input_encoder(py::module_& module);

}  // namespace hotrow::executor

PYBIND11_MODULE(_executor, module) {
  namespace py = pybind11;
  using namespace hotrow;
  module.doc() = "The native executor. Private: use hotrow.load.";
  py::module_::import("hotrow.plugin._native");
  py::register_local_exception_translator(executor::translate);
  executor::bind_input_encoder(module);
  py::class_<executor::Executor>(module, "Executor")
      .def(py::init<const std::string&, std::string, std::string, const std::string&,
                    const std::vector<std::pair<TableConfig, std::shared_ptr<HostTable>>>&, int,
                    size_t, py::object>())
      .def("run", &executor::Executor::run);
}
