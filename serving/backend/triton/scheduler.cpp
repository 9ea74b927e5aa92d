#include "backend/triton/scheduler.h"

#include <algorithm>

#include "backend/executor/nvtx.h"
#include "core/base/log.h"

namespace hotrow::triton {
namespace {

using Seconds = std::chrono::duration<double>;

constexpr std::chrono::milliseconds kExpiryInterval{20};
constexpr std::chrono::milliseconds kQuickBatch{1};
// A request that arrives sooner than this after a batch was already on its way, so others may be.
constexpr std::chrono::microseconds kShortestRoundTrip{25};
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
      has_tiers_(std::any_of(model.tables().begin(), model.tables().end(),
                             [](const auto& table) { return table.config.is_tiered(); })),
      waiting_gauge_("hotrow_requests_waiting", "Requests in the queue",
                     {{"model", name_}, {"version", std::to_string(version)}}, 0) {
  if (model.program().marks_unknown_items) {
    unknown_items_ =
        model_counter("hotrow_unknown_items_total", "Candidates that the catalogue lacks", name_);
  }
  for (const PlacedWorker& placed : workers_) idle_.push_back(&placed);
  for (size_t i = 0; i < workers_.size(); ++i) threads_.emplace_back([this] { keep_working(); });
  threads_.emplace_back([this] { keep_expiring(); });
}

Scheduler::~Scheduler() {
  {
    const std::lock_guard lock(mutex_);
    is_stopping_ = true;
  }
  stopping_.notify_one();
  has_work_.notify_all();
  for (std::thread& thread : threads_) thread.join();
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
  const bool runs_here = runs_on_arrival(*call);
  waiting_.push_back(std::move(call));
  waiting_size_ += size;
  ++held_;
  if (runs_here) run_next_batch(lock);
  const bool wakes = !waiting_.empty() && !idle_.empty();
  lock.unlock();
  if (wakes) has_work_.notify_one();
}

// While Triton's thread runs a batch, nothing bounds the requests behind it. So the batch must be
// like the last one, which was quick, and must not wait for a store or for other requests.
bool Scheduler::runs_on_arrival(const Call& call) const {
  return held_ == 0 && !idle_.empty() && !has_tiers_ && policy_.delay == Clock::duration::zero() &&
         last_batch_time_ < kQuickBatch && call.size() <= 2 * last_batch_size_ &&
         call.arrival() - last_batch_end_ > kShortestRoundTrip;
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

void Scheduler::keep_working() {
  std::unique_lock lock(mutex_);
  while (!is_stopping_) {
    if (waiting_.empty() || idle_.empty()) {
      has_work_.wait(lock);
    } else if (!is_batch_ready()) {
      const Clock::time_point until = waiting_.front()->arrival() + policy_.delay;
      has_work_.wait_until(lock, until);
    } else {
      try {
        run_next_batch(lock);
      } catch (const std::exception& error) {
        log_error(concat("cannot schedule a batch: ", error.what()));
        if (!lock.owns_lock()) lock.lock();
      }
    }
  }
}

void Scheduler::run_next_batch(std::unique_lock<std::mutex>& lock) {
  Calls calls = take_batch();
  std::vector<Call*> live;
  live.reserve(calls.size());
  const PlacedWorker* placed = idle_.front();
  idle_.pop_front();
  const bool leaves_work = !waiting_.empty() && !idle_.empty();
  lock.unlock();
  if (leaves_work) has_work_.notify_one();

  const Clock::time_point start = Clock::now();
  int64_t size = 0;
  for (const auto& call : calls) {
    if (refuse_if_late(*call, start)) continue;
    live.push_back(call.get());
    size += call->size();
  }
  if (!live.empty()) run(*placed, live.data(), live.size());
  const Clock::duration elapsed = Clock::now() - start;
  const size_t count = calls.size();
  calls.clear();

  lock.lock();
  held_ -= count;
  // On one device, the worker that ran last runs next, since its memory is still in the caches.
  // Several GPUs take turns, because each one's cache learns only from the requests that it gets.
  if (workers_.front().device == workers_.back().device) {
    idle_.push_front(placed);
  } else {
    idle_.push_back(placed);
  }
  if (live.size() == count) record_pace(size, elapsed);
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

void Scheduler::record_pace(int64_t size, Clock::duration elapsed) {
  last_batch_time_ = elapsed;
  last_batch_size_ = size;
  last_batch_end_ = Clock::now();
  // Only under a backlog are batches as full as those that a new request would wait for.
  if (waiting_.empty()) return;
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
  count_refusal(name_);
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
    if (unknown_items_) count_unknown_items(replies[i].back());
    calls[i]->answer(model_.program(), replies[i], placed.device, placed.worker->version(), times);
  }
  calls[0]->report_batch(model_.program().plan.layout == executor::Layout::kRows ? size : count,
                         times);
}

void Scheduler::count_unknown_items(const executor::Tensor& is_found) const noexcept {
  const auto* flags = static_cast<const uint8_t*>(is_found.data);
  try {
    if (const auto unknown = std::count(flags, flags + executor::byte_count(is_found), 0)) {
      unknown_items_->add(unknown);
    }
  } catch (const std::exception& error) {
    log_error(error.what());
  }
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
    lock.unlock();
    for (const auto& call : late) refuse_if_late(*call, now);
    late.clear();
    lock.lock();
  }
}

}  // namespace hotrow::triton
