#include "backend/triton/scheduler.h"

#include <algorithm>

#include "backend/executor/nvtx.h"

namespace hotrow::triton {
namespace {

using Seconds = std::chrono::duration<double>;

constexpr std::chrono::milliseconds kExpiryInterval{20};
// The weight of the newest batch in the moving averages.
constexpr double kSmoothing = 0.2;

int64_t milliseconds(Clock::duration duration) {
  return std::chrono::duration_cast<std::chrono::milliseconds>(duration).count();
}

}  // namespace

Scheduler::Scheduler(std::string name, uint64_t version, const executor::Model& model,
                     std::vector<PlacedWorker> workers, QueuePolicy policy)
    : name_(std::move(name)),
      model_(model),
      workers_(std::move(workers)),
      policy_(std::move(policy)),
      waiting_gauge_("hotrow_requests_waiting", "Requests in the queue",
                     {{"model", name_}, {"version", std::to_string(version)}}, 0) {
  for (const PlacedWorker& placed : workers_) idle_.push_back(&placed);
  expiry_thread_ = std::thread([this] { keep_expiring(); });
}

Scheduler::~Scheduler() {
  {
    const std::lock_guard lock(mutex_);
    is_stopping_ = true;
  }
  stopping_.notify_one();
  expiry_thread_.join();
}

void Scheduler::submit(Instance* instance, Request* request) {
  auto call = std::make_unique<Call>(instance, request);
  try {
    call->read(model_);
  } catch (...) {
    return call->refuse(refusal_for(std::current_exception()));
  }
  std::unique_lock lock(mutex_);
  if (const std::string why = why_full(); !why.empty()) {
    lock.unlock();
    return refuse_for_overload(*call, why);
  }
  const int64_t size = call->size();
  waiting_.push_back(std::move(call));
  waiting_size_ += size;
  ++held_;
  arrived_.notify_all();
}

std::string Scheduler::why_full() const {
  if (held_ >= policy_.max_requests) return concat("its queue holds ", held_, " requests");
  if (waiting_.empty() || !idle_.empty() || size_per_batch_ == 0) return "";
  // This errs on the low side, as requests that would be answered in time must not be refused.
  const double batches = std::min<double>(waiting_.size(), waiting_size_ / size_per_batch_);
  const Seconds expected(batches * seconds_per_batch_ / workers_.size());
  if (expected <= policy_.max_wait) return "";
  return concat("a request would wait for more than ", milliseconds(policy_.max_wait), " ms");
}

void Scheduler::work() {
  std::unique_lock lock(mutex_);
  if (idle_.empty() || waiting_.empty()) return;
  const PlacedWorker* placed = idle_.front();
  idle_.pop_front();
  while (!waiting_.empty()) {
    if (!is_batch_ready()) {
      const Clock::time_point until = waiting_.front()->arrival() + policy_.delay;
      arrived_.wait_until(lock, until);
      continue;
    }
    Calls calls = take_batch();
    lock.unlock();
    const Clock::time_point start = Clock::now();
    std::vector<Call*> live;
    for (const auto& call : calls) {
      if (!refuse_if_late(*call, start)) live.push_back(call.get());
    }
    if (!live.empty()) run(*placed, live.data(), live.size());
    lock.lock();
    held_ -= calls.size();
    if (live.size() == calls.size()) record_pace(calls, Clock::now() - start);
    lock.unlock();
    calls.clear();
    lock.lock();
  }
  // The worker that ran last runs next, since its memory is still in the caches.
  idle_.push_front(placed);
}

bool Scheduler::is_batch_ready() const {
  if (!policy_.joins || policy_.delay == Clock::duration::zero()) return true;
  const auto& preferred = policy_.preferred_sizes;
  const int64_t enough = preferred.empty() ? model_.program().max_size
                                           : *std::min_element(preferred.begin(), preferred.end());
  return waiting_size_ >= enough || Clock::now() >= waiting_.front()->arrival() + policy_.delay;
}

// The oldest request always goes first, and takes along those that can join it.
Scheduler::Calls Scheduler::take_batch() {
  Calls calls;
  auto next = waiting_.begin();
  calls.push_back(remove(next));
  const auto& preferred = policy_.preferred_sizes;
  const int64_t limit = preferred.empty() ? model_.program().max_size
                                          : *std::max_element(preferred.begin(), preferred.end());
  int64_t size = calls.front()->size();
  while (policy_.joins && next != waiting_.end() && size + (*next)->size() <= limit) {
    if (model_.can_join(calls.front()->inputs(), (*next)->inputs())) {
      calls.push_back(remove(next));
      size += calls.back()->size();
    } else {
      ++next;
    }
  }
  return calls;
}

std::unique_ptr<Call> Scheduler::remove(std::deque<std::unique_ptr<Call>>::iterator& position) {
  std::unique_ptr<Call> call = std::move(*position);
  position = waiting_.erase(position);
  waiting_size_ -= call->size();
  return call;
}

// Only under a backlog are batches as full as those that a new request would wait for.
void Scheduler::record_pace(const Calls& calls, Clock::duration elapsed) {
  if (waiting_.empty()) return;
  double size = 0;
  for (const auto& call : calls) size += call->size();
  const double weight = size_per_batch_ == 0 ? 1 : kSmoothing;
  seconds_per_batch_ += weight * (Seconds(elapsed).count() - seconds_per_batch_);
  size_per_batch_ += weight * (size - size_per_batch_);
}

bool Scheduler::is_late(const Call& call, Clock::time_point now) const {
  return now > call.deadline() || now > call.arrival() + policy_.delay + policy_.max_wait ||
         call.is_cancelled();
}

bool Scheduler::refuse_if_late(Call& call, Clock::time_point now) {
  if (!is_late(call, now)) return false;
  if (call.is_cancelled()) {
    call.refuse({kCancelledCode, "the caller cancelled the request"});
  } else if (now > call.deadline()) {
    call.refuse({kUnavailableCode, "the request's timeout expired while it was in the queue"});
  } else {
    refuse_for_overload(
        call, concat("the request waited for more than ", milliseconds(policy_.max_wait), " ms"));
  }
  return true;
}

void Scheduler::refuse_for_overload(Call& call, const std::string& why) {
  try {
    count_refusal(name_);
  } catch (const std::exception&) {
    // Triton's metrics are turned off.
  }
  call.refuse(
      {kUnavailableCode, concat("model '", name_, "' is overloaded: ", why, "; try again")});
}

void Scheduler::run(const PlacedWorker& placed, Call* const* calls, size_t count) {
  BatchTimes times{Clock::now(), {}};
  std::vector<executor::Tensors> replies;
  int64_t size = 0;
  try {
    executor::Batch batch;
    for (size_t i = 0; i < count; ++i) {
      batch.push_back(&calls[i]->inputs());
      size += calls[i]->size();
    }
    replies = placed.worker->run(batch);
  } catch (...) {
    const Refusal refusal = refusal_for(std::current_exception());
    if (count == 1 || refusal.code == kUnavailableCode) {
      for (size_t i = 0; i < count; ++i) calls[i]->refuse(refusal);
    } else {
      // Halving the batch finds the requests at fault, which then fail alone.
      run(placed, calls, count / 2);
      run(placed, calls + count / 2, count - count / 2);
    }
    return;
  }
  times.compute_end = Clock::now();
  const executor::NvtxRange range("hotrow: reply");
  for (size_t i = 0; i < count; ++i) {
    calls[i]->answer(model_.program(), replies[i], placed.device, times);
  }
  calls[0]->report_batch(model_.program().is_batched ? size : count, times);
}

void Scheduler::keep_expiring() {
  std::unique_lock lock(mutex_);
  while (!stopping_.wait_for(lock, kExpiryInterval, [&] { return is_stopping_; })) {
    waiting_gauge_.set(waiting_.size());
    const Clock::time_point now = Clock::now();
    Calls late;
    for (auto next = waiting_.begin(); next != waiting_.end();) {
      if (is_late(**next, now)) {
        late.push_back(remove(next));
      } else {
        ++next;
      }
    }
    if (late.empty()) continue;
    held_ -= late.size();
    arrived_.notify_all();
    lock.unlock();
    for (const auto& call : late) refuse_if_late(*call, now);
    late.clear();
    lock.lock();
  }
}

}  // namespace hotrow::triton
