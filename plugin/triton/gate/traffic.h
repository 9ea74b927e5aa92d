// Measures the requests of a model: their times, their batches and their scores.
//
// Every backend reports its times to Triton and sends its replies through Triton. The gate listens
// to those calls, so the same code measures our backend, the Python backend and tensorrt_plan.
#pragma once

#include <chrono>
#include <list>
#include <mutex>
#include <random>
#include <string_view>

#include "triton/gate/gate.h"
#include "triton/measurements.h"

namespace hotrow::triton {

class Traffic {
 public:
  using Clock = std::chrono::steady_clock;  // Backends report their times on this clock.

  // What the replies of the model's current version hold.
  struct alignas(2) Replies {
    bool have_scores;
    bool mark_unknown_items;
  };

  // Returns the model's one instance, which lasts as long as the process.
  static Traffic& start(const std::string& model, Replies replies);
  // Returns null for a model that was never started.
  static Traffic* find(std::string_view model);

  explicit Traffic(std::string model);

  void observe_stages(Clock::time_point arrival, Clock::time_point start,
                      Clock::time_point compute_end, Clock::time_point end);
  void observe_total(Clock::duration elapsed);
  void observe_batch(uint64_t size) { batch_sizes_.histogram.observe(size); }
  void observe_reply(Response* response);

 private:
  struct Tracked {
    explicit Tracked(std::vector<double> bounds) : histogram(std::move(bounds)) {}

    Histogram histogram;
    Histogram::Cursor published;
  };
  struct Output;
  struct Scores {
    explicit Scores(std::string name);

    const std::string output;
    Tracked finite;
    uint64_t others = 0, others_published = 0;
  };

  bool is_time_to_sample();
  void sample(const Output& output);
  void read(Measurements& out);

  const std::string model_;
  std::atomic<Replies> replies_{{false, false}};
  Tracked queue_, compute_, reply_, total_, batch_sizes_;
  std::atomic<uint64_t> unknown_items_{0};
  uint64_t unknown_items_published_ = 0;

  std::atomic<Clock::rep> next_sample_{0};
  // Only sampled replies take this lock, and they do not wait for it.
  std::mutex scores_mutex_;
  std::list<Scores> scores_;
  std::minstd_rand random_;
};

}  // namespace hotrow::triton
