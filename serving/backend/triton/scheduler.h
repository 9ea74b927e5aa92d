// A model's queue, and the dynamic batching of its requests.
//
// The scheduler follows the leader/followers pattern. It has no threads for running batches: the
// Triton thread that delivers a request runs it too if a worker is idle, which spares a lone
// request the wake-up of another thread. A thread that holds a worker goes on taking batches until
// the queue is empty. Triton is given one thread more than there are workers, so one is always free
// to queue or refuse new requests.
//
// The invariant is that if a request waits, every worker is held by a thread that will look at the
// queue again. It holds because a thread gives its worker back only under the lock, having seen the
// queue empty, and because every thread that queues a request then looks for an idle worker.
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

  // Queues the request, or refuses it at once.
  void submit(Instance* instance, Request* request);
  // Runs batches until the queue is empty, or returns at once if every worker is busy.
  void work();

 private:
  using Calls = std::vector<std::unique_ptr<Call>>;

  // These are called with the lock held.
  std::string why_full() const;
  bool is_batch_ready() const;
  Calls take_batch();
  std::unique_ptr<Call> remove(std::deque<std::unique_ptr<Call>>::iterator& position);
  void record_pace(const Calls& calls, Clock::duration elapsed);

  // Returns whether the call was refused because its time is up or its caller has gone.
  bool refuse_if_late(Call& call, Clock::time_point now);
  bool is_late(const Call& call, Clock::time_point now) const;
  void refuse_for_overload(Call& call, const std::string& why);
  void run(const PlacedWorker& placed, Call* const* calls, size_t count);
  void keep_expiring();

  const std::string name_;
  const executor::Model& model_;
  const std::vector<PlacedWorker> workers_;
  const QueuePolicy policy_;
  // Triton's own count of pending requests leaves out those that a backend has taken.
  const Gauge waiting_gauge_;

  std::mutex mutex_;
  std::condition_variable arrived_, stopping_;
  std::deque<std::unique_ptr<Call>> waiting_;
  std::deque<const PlacedWorker*> idle_;
  size_t held_ = 0;
  int64_t waiting_size_ = 0;
  // Moving averages over the batches that left other requests waiting.
  double seconds_per_batch_ = 0, size_per_batch_ = 0;
  bool is_stopping_ = false;
  // Refuses late requests while every worker is busy.
  std::thread expiry_thread_;
};

}  // namespace hotrow::triton
