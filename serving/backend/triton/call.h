// One of Triton's requests, from the time it reaches the backend until it is released.
#pragma once

#include <chrono>
#include <exception>

#include "backend/executor/model.h"
#include "backend/triton/api.h"

namespace hotrow::triton {

// Triton's statistics use the same clock.
using Clock = std::chrono::steady_clock;

// Why a request gets no outputs. The code is one of Triton's, and decides the HTTP status.
struct Refusal {
  int code;
  std::string message;
};

// Only a malformed request is the caller's fault. After a store's or a GPU's failure, the same
// request may succeed later or on another server.
Refusal refusal_for(const std::exception_ptr& exception) noexcept;

struct BatchTimes {
  Clock::time_point start, compute_end;
};

// Each call gets exactly one of `answer` and `refuse`. Destroying it releases the request, after
// which Triton may unload the model.
class Call {
 public:
  Call(Instance* instance, Request* request) : instance_(instance), request_(request) {}
  ~Call();
  Call(const Call&) = delete;
  Call& operator=(const Call&) = delete;

  // Finds the inputs, and fails if they are malformed.
  void read(const executor::Model& model);

  const executor::Request& inputs() const { return inputs_; }
  int64_t size() const { return size_; }
  Clock::time_point arrival() const { return arrival_; }
  // The time after which the caller no longer wants an answer, if it set one.
  Clock::time_point deadline() const { return deadline_; }
  bool is_cancelled() const noexcept;

  void answer(const executor::Program& program, const executor::Tensors& outputs, int device,
              std::optional<uint64_t> version, const BatchTimes& times) noexcept;
  void refuse(const Refusal& refusal) noexcept;
  // Counts one execution of a batch that this call was part of.
  void report_batch(uint64_t rows, const BatchTimes& times) const noexcept;

 private:
  executor::Input read_input(const executor::TensorSpec& spec);
  void write_outputs(Response* response, const executor::Program& program,
                     const executor::Tensors& outputs, int device) const;
  void send(Response* response, const Refusal* refusal, const BatchTimes& times) noexcept;

  Instance* const instance_;
  Request* const request_;
  const Clock::time_point arrival_ = Clock::now();
  Clock::time_point deadline_ = Clock::time_point::max();
  executor::Request inputs_;
  // Copies of the inputs that arrived in GPU memory, and the keys that were made from strings.
  std::vector<std::unique_ptr<std::byte[]>> downloads_;
  int64_t size_ = 0;
};

}  // namespace hotrow::triton
