// Runs a planner's tasks on other threads while the calling thread reports progress.
#pragma once

#include <atomic>
#include <chrono>
#include <functional>
#include <limits>
#include <optional>

#include "remate/plan.hpp"

namespace remate {

class Workers {
 public:
  // The time limit counts from here. The options must outlive the workers.
  explicit Workers(const PlanOptions& options);

  // Calls task(0) to task(count - 1) and waits for them. An exception from a task or from
  // on_progress cancels the rest, and is thrown once they have stopped.
  void run(int count, const std::function<void(int)>& task);

  // Starts a phase that takes `share` of the remaining work, and heeds the time limit or not.
  enum class TimeLimit : std::uint8_t { heeded, ignored };
  void begin_phase(double share, TimeLimit time_limit);

  // Keeps back, for the end, as much of the time limit as has been used.
  void reserve_as_long_again() { reserve_ = Clock::now() - start_; }

  // Restarts the time limit and the progress, for another plan.
  void restart();

  // Tasks may call the following from any thread.

  bool cancelled() const { return cancelled_; }
  double share_of_time_used() const;  // 0 without a limit

  // Adds to the share of the work that is done.
  void advance(double share) { done_ += share * phase_share_; }

  // Notes a plan that fits the budget. The time limit ends no search before there is one.
  void report_plan(double overhead);
  bool has_plan() const { return best_overhead_ < std::numeric_limits<double>::infinity(); }

 private:
  using Clock = std::chrono::steady_clock;

  void report_progress();

  const PlanOptions& options_;
  Clock::time_point start_ = Clock::now();
  Clock::time_point next_report_ = start_;
  Clock::duration reserve_{};
  TimeLimit time_limit_ = TimeLimit::heeded;
  double phase_share_ = 1;
  std::atomic<bool> cancelled_ = false;
  std::atomic<double> done_ = 0;
  std::atomic<double> best_overhead_ = std::numeric_limits<double>::infinity();
};

}  // namespace remate
