// The executor's public interface, which the Triton backend and the Python bindings both use.
#pragma once

#include "backend/executor/tables.h"

namespace hotrow::executor {

using Batch = std::vector<const Request*>;

// Runs one batch at a time on one device. Several workers on a GPU overlap their work.
class Worker {
 public:
  virtual ~Worker() = default;

  // Returns each request's outputs, which are in host memory and valid until the next call. The
  // requests have passed Model::check, and are either one alone or all able to join the first.
  virtual std::vector<Tensors> run(const Batch& batch) = 0;
  // The version of the model that the last batch saw. Bare tables have none.
  virtual std::optional<uint64_t> version() const { return std::nullopt; }
  // Prepares each batch size, so that no request has to wait for that.
  virtual void warm_up() = 0;
};

// All methods may be called from any thread. A model must outlive its workers.
class Model {
 public:
  // `devices` lists the GPUs, or is {kCpu}.
  static std::unique_ptr<Model> open(Program program, StoredWeights weights, Tables tables,
                                     const std::vector<int>& devices);
  virtual ~Model() = default;

  const Program& program() const { return program_; }
  const Tables& tables() const { return tables_; }

  // Fails for a malformed request. Otherwise it returns the request's size, in the unit of
  // Program::max_size.
  virtual int64_t check(const Request& request) const = 0;
  virtual bool can_join(const Request& first, const Request& other) const = 0;
  virtual std::unique_ptr<Worker> new_worker(int device) const = 0;

 protected:
  Model(Program program, Tables tables)
      : program_(std::move(program)), tables_(std::move(tables)) {}

  // Fails unless each input has its declared shape, and as many bytes as that shape needs.
  void check_shapes(const Request& request) const;

 private:
  const Program program_;
  const Tables tables_;
};

std::unique_ptr<Model> open_graph_model(Program, StoredWeights, Tables,
                                        const std::vector<int>& devices);
std::unique_ptr<Model> open_bare_tables(Program, Tables, const std::vector<int>& devices);

}  // namespace hotrow::executor
