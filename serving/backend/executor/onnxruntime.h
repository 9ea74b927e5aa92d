// Runs a graph on the CPU with ONNX Runtime's C library. Lookups are a custom operator.
#pragma once

#include "backend/executor/program.h"

namespace hotrow::executor {

// The weights and the threads, which all of a model's sessions share.
class OnnxModel {
 public:
  // The program must outlive this, and this its sessions.
  OnnxModel(const Program& program, const std::string& serialised_graph);
  ~OnnxModel();

  std::unique_ptr<Session> new_session() const;

 private:
  struct Loaded;
  class OnnxSession;

  std::unique_ptr<Loaded> loaded_;
};

}  // namespace hotrow::executor
