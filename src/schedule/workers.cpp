#include "schedule/workers.hpp"

#include <algorithm>
#include <future>
#include <thread>
#include <vector>

namespace remate {
namespace {

constexpr std::chrono::milliseconds report_interval{100};

}  // namespace

Workers::Workers(const PlanOptions& options) : options_(options) {}

void Workers::run(int count, const std::function<void(int)>& task) {
  std::atomic<int> next = 0;
  const auto work = [&] {
    try {
      for (int index = next++; index < count && !cancelled(); index = next++) task(index);
    } catch (...) {
      cancelled_ = true;
      throw;
    }
  };
  const int cores = std::max(1, static_cast<int>(std::thread::hardware_concurrency()));
  const int thread_count = std::min(count, options_.threads > 0 ? options_.threads : cores);
  std::vector<std::future<void>> threads;  // their destructors wait
  try {
    for (int thread = 0; thread < thread_count; ++thread) {
      threads.push_back(std::async(std::launch::async, work));
    }
    for (std::future<void>& thread : threads) {
      do {
        if (Clock::now() >= next_report_) report_progress();
      } while (thread.wait_until(next_report_) != std::future_status::ready);
      thread.get();
    }
  } catch (...) {
    cancelled_ = true;
    throw;
  }
}

double Workers::share_of_time_used() const {
  if (!options_.time_limit || time_limit_ == TimeLimit::ignored) return 0;
  return std::chrono::duration<double>(Clock::now() - start_ + reserve_).count() /
         *options_.time_limit;
}

void Workers::report_plan(double overhead) {
  double best = best_overhead_;
  while (overhead < best && !best_overhead_.compare_exchange_weak(best, overhead)) {
  }
}

void Workers::begin_phase(double share, TimeLimit time_limit) {
  phase_share_ = share * std::max(0.0, 1 - done_);
  time_limit_ = time_limit;
}

void Workers::restart() {
  start_ = Clock::now();
  done_ = 0;
  best_overhead_ = std::numeric_limits<double>::infinity();
}

void Workers::report_progress() {
  if (options_.on_progress) {
    Progress progress{.fraction = std::min(1.0, done_.load())};
    if (has_plan()) progress.best_overhead = best_overhead_;
    options_.on_progress(progress);
  }
  next_report_ = Clock::now() + report_interval;
}

}  // namespace remate
