// A model's queue, and the dynamic batching of its requests.
//
// Triton's thread queues each request and returns. A pool of threads, one for each worker, takes
// batches from the queue for as long as there are any. A batch is whatever has arrived while the
// workers were busy, so it grows with the load and a lone request never waits for company.
//
// Waking a thread costs a lone request as much time as the GPU does. So if the model is idle and
// quick, Triton's thread runs the request itself, and any that arrive meanwhile wait inside Triton.
//
// The invariant is that while a request waits and a worker is idle, some thread is about to take
// it. It holds because a thread of the pool sleeps only after seeing, under the lock, that one of
// the two is missing, and because whoever supplies either then wakes a thread or works itself.
#pragma once

#include <condition_variable>
#include <deque>
#include <mutex>
#include <thread>

#include "backend/triton/call.h"
#include "triton/series.h"

namespace hotrow::triton {

struct QueuePolicy {
  // The most requests that the model holds, whether they wait or run.
  size_t max_requests;
  // The longest that a request waits for a worker, after any delay.
  Clock::duration max_wait;
  bool joins;
  // How long a request may wait for others to join it, and the batch sizes that end that wait.
  Clock::duration delay;
  std::vector<int64_t> preferred_sizes;
};

struct PlacedWorker {
  std::unique_ptr<executor::Worker> worker;
  int device;
};

class Scheduler {
 public:
  Scheduler(std::string name, uint64_t version, const executor::Model& model,
            std::vector<PlacedWorker> workers, QueuePolicy policy);
  ~Scheduler();

  // Queues the request, runs it, or refuses it at once.
  void submit(Instance* instance, Request* request);

 private:
  using Calls = std::vector<std::unique_ptr<Call>>;

  // These are called with the lock held.
  std::string why_full() const;
  bool runs_on_arrival(const Call& call) const;
  bool is_batch_ready() const;
  // Releases the lock while the batch runs.
  void run_next_batch(std::unique_lock<std::mutex>& lock);
  Calls take_batch();
  std::unique_ptr<Call> remove(std::deque<std::unique_ptr<Call>>::iterator& position);
  void record_pace(int64_t size, Clock::duration elapsed);

  // Returns whether the call was refused because its time is up or its caller has gone.
  bool refuse_if_late(Call& call, Clock::time_point now);
  bool is_late(const Call& call, Clock::time_point now) const;
  void refuse_for_overload(Call& call, const std::string& why);
  void run(const PlacedWorker& placed, Call* const* calls, size_t count);
  void count_unknown_items(const executor::Tensor& is_found) const noexcept;
  void keep_working();
  void keep_expiring();

  const std::string name_;
  const executor::Model& model_;
  const std::vector<PlacedWorker> workers_;
  const QueuePolicy policy_;
  const bool has_tiers_;
  // Triton's own count of pending requests leaves out those that a backend has taken.
  const Gauge waiting_gauge_;
  const Counter* unknown_items_ = nullptr;

  std::mutex mutex_;
  std::condition_variable has_work_, stopping_;
  std::deque<std::unique_ptr<Call>> waiting_;
  std::deque<const PlacedWorker*> idle_;
  size_t held_ = 0;
  int64_t waiting_size_ = 0;
  // Moving averages over the batches that left other requests waiting.
  double seconds_per_batch_ = 0, size_per_batch_ = 0;
  Clock::duration last_batch_time_ = Clock::duration::max();
  int64_t last_batch_size_ = 0;
  Clock::time_point last_batch_end_;
  bool is_stopping_ = false;
  // One for each worker, and one that refuses late requests while every worker is busy.
  std::vector<std::thread> threads_;
};

}  // namespace hotrow::triton
