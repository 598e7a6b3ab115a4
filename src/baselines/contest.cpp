#include "baselines/contest.hpp"

#include <algorithm>
#include <utility>

namespace remate {

Contest::Contest(const Problem& problem, std::optional<Bytes> budget, Limits limits,
                 std::function<bool()> should_stop)
    : problem_(problem), budget_(budget), limits_(limits), should_stop_(std::move(should_stop)) {}

Contest::Verdict Contest::enter(const std::function<std::optional<Steps>(Limits)>& write) {
  if (should_stop_()) return Verdict::given_up;
  std::optional<Steps> steps = write(limits_);
  if (!steps) return Verdict::given_up;
  Entry entry{.peak_bytes = peak_of(problem_, *steps), .overhead = overhead_of(problem_, *steps)};
  entry.steps = std::move(*steps);
  if (budget_ && entry.peak_bytes <= *budget_) {
    if (!cheapest_ || std::pair(entry.overhead, entry.steps.size()) <
                          std::pair(cheapest_->overhead, cheapest_->steps.size())) {
      limits_.overhead = entry.overhead;
      cheapest_ = std::move(entry);
    }
    return Verdict::fits;
  }
  // Ties go by length and not by cost, so that timings do not change the smallest.
  if (!smallest_ || std::pair(entry.peak_bytes, entry.steps.size()) <
                        std::pair(smallest_->peak_bytes, smallest_->steps.size())) {
    smallest_ = std::move(entry);
  }
  return Verdict::over_budget;
}

Bytes peak_of(const Problem& problem, const Steps& steps) {
  return steps.empty() ? problem.resident_bytes : std::ranges::max(memory_by_step(problem, steps));
}

double overhead_of(const Problem& problem, const Steps& steps) {
  std::vector<bool> has_run(problem.ops.size());
  double overhead = 0;
  for (const OpId op : steps) {
    if (has_run[op]) overhead += problem.ops[op].cost;
    has_run[op] = true;
  }
  return overhead;
}

}  // namespace remate
