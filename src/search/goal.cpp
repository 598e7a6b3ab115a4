#include "search/goal.hpp"

#include <algorithm>
#include <cmath>

namespace remate {
namespace {

// Without a budget, 1% less memory is worth this many percent of overhead.
constexpr double worth_of_memory = 20;

// Above any overhead, so that a schedule that fits ranks before all that do not.
constexpr double over_budget_rank = 1e9;

// The search stops this near the bound: a share of the bound, clamped to shares of the plain cost.
constexpr double relative_gap = 5e-3;
constexpr double least_gap = 1e-7;
constexpr double most_gap = 1e-4;

}  // namespace

Candidate measure(const Problem& problem, Steps steps) {
  Candidate candidate{.peak_bytes = std::ranges::max(memory_by_step(problem, steps))};
  std::vector<bool> has_run(problem.ops.size());
  for (const OpId op : steps) {
    if (has_run[op]) candidate.overhead += problem.ops[op].cost;
    has_run[op] = true;
  }
  candidate.steps = std::move(steps);
  return candidate;
}

int step_limit(const Problem& problem) {
  return std::max(4 * problem.op_count(), 256);
}

double Goal::rank(Bytes peak_bytes, double overhead) const {
  const auto peak = static_cast<double>(peak_bytes);
  if (!budget) return worth_of_memory * std::log1p(peak) + overhead;
  return fits(peak_bytes) ? overhead : over_budget_rank + peak;
}

bool Goal::is_met(const Candidate& candidate) const {
  const double gap = std::clamp(relative_gap * overhead_bound, least_gap, most_gap);
  return candidate.peak_bytes <= budget.value_or(peak_bound) &&
         candidate.overhead <= overhead_bound + gap;
}

}  // namespace remate
