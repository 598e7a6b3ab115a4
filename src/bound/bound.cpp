#include "bound/bound.hpp"

#include <algorithm>

#include "bound/pivots.hpp"

namespace remate {
namespace {

// Shares of the time limit. The first pivot gets more, since its cuts are the search's best seeds.
constexpr double first_pivot_time = 0.7;
constexpr double other_pivots_time = 0.3;

}  // namespace

Bound prove_bound(const Problem& problem, Bytes budget, Workers& workers) {
  Bound bound{.peak_bytes = largest_op_memory(problem)};
  if (bound.peak_bytes > budget || problem.ops.empty()) return bound;

  // The first pivots are nearly always the best, so a large graph can do with few.
  const int count = std::clamp(20'000 / problem.op_count(), 2, 32);
  std::vector<OpId> pivots;
  const auto is_past = [&](double share) {
    return workers.cancelled() || workers.share_of_time_used() > share;
  };
  workers.run(1, [&](int) {
    pivots = choose_pivots(problem, budget, count, [&] { return is_past(first_pivot_time); });
  });
  bound.pivots.resize(pivots.size());
  workers.run(static_cast<int>(pivots.size()), [&](int index) {
    const auto should_stop = [&] {
      return is_past(index == 0 ? first_pivot_time : other_pivots_time);
    };
    if (!should_stop()) bound.pivots[index] = bound_at(problem, pivots[index], budget, should_stop);
  });
  std::ranges::stable_sort(bound.pivots, std::greater(), &PivotBound::overhead);
  bound.overhead = bound.pivots.front().overhead;
  for (const PivotBound& pivot : bound.pivots) {
    bound.peak_bytes = std::max(bound.peak_bytes, pivot.peak_bytes);
  }
  return bound;
}

}  // namespace remate
