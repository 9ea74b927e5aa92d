// A model's tables, and lookups in them on the CPU.
#pragma once

#include "backend/executor/program.h"
#include "core/lookup/host_table.h"

namespace hotrow::executor {

struct Table {
  TableConfig config;
  std::shared_ptr<HostTable> host;
};
// In the order of their ids.
using Tables = std::vector<Table>;

// One lookup's part of the tensors that Lookups::look_up receives.
struct LookupCall {
  const LookupSpec& spec;
  const Tensor& keys;
  int64_t key_count;
  Pooling pooling;
  const Tensor& output;
};

// Fails if the tensors do not suit the node or the tables.
std::vector<LookupCall> calls_of(const std::vector<LookupSpec>& node, const Tables& tables,
                                 const Tensors& inputs, const Tensors& outputs);

class HostLookups final : public Lookups {
 public:
  HostLookups(const LookupNodes& nodes, const Tables& tables) : nodes_(nodes), tables_(tables) {}

  void look_up(int64_t node, const Tensors& inputs, const Tensors& outputs) override;
  void interact(int64_t, const Tensor&, const Tensor&, const Tensor&) override;

 private:
  const LookupNodes& nodes_;
  const Tables& tables_;
};

}  // namespace hotrow::executor
