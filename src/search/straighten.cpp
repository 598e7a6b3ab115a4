#include "search/straighten.hpp"

#include <algorithm>
#include <numeric>
#include <utility>

#include "search/timeline.hpp"

namespace remate {
namespace {

constexpr int straightening_passes = 3;

// The steps' positions, in the order that they would have if memory did not matter.
std::vector<RunId> natural_order(const Problem& problem, const Steps& steps, const Steps& order) {
  std::vector<int> rank(problem.ops.size());
  for (int at = 0; at < std::ssize(order); ++at) rank[order[at]] = at;
  std::vector<int> runs_left(problem.ops.size());
  for (const OpId op : steps) ++runs_left[op];

  const int never = problem.op_count();
  std::vector<int> needed_at(problem.tensors.size(), never);
  std::vector<std::pair<int, int>> keys(steps.size());
  for (auto step = std::ssize(steps) - 1; step >= 0; --step) {
    const OpId op = steps[step];
    int due = never;
    for (const TensorId output : problem.ops[op].outputs) {
      due = std::min(due, std::exchange(needed_at[output], never));
    }
    if (--runs_left[op] == 0) due = rank[op];
    for (const Input& input : problem.ops[op].inputs) {
      needed_at[input.tensor] = std::min(needed_at[input.tensor], due);
    }
    keys[step] = {due, rank[op]};
  }
  std::vector<RunId> runs(steps.size());
  std::iota(runs.begin(), runs.end(), 0);
  std::ranges::stable_sort(runs, {}, [&](RunId run) { return keys[run]; });
  return runs;
}

}  // namespace

Steps straighten(const Problem& problem, const Steps& steps, const Steps& order, Bytes limit,
                 const std::function<bool()>& must_stop) {
  if (must_stop()) return steps;
  const std::vector<RunId> runs = natural_order(problem, steps, order);
  Timeline timeline(problem, steps);
  std::int64_t next_rebalance = 0;
  for (int pass = 0; pass < straightening_passes; ++pass) {
    for (std::size_t at = 1; at < runs.size(); ++at) {
      if (at % 1024 == 0 && must_stop()) return timeline.steps();
      if (timeline.run_near(timeline.place(runs[at - 1]), 1) == runs[at]) continue;
      timeline.move(runs[at], timeline.place(runs[at - 1]) + 1);
      if (!timeline.edits_are_legal() ||
          problem.resident_bytes + timeline.profile().peak() > limit) {
        timeline.undo();
        continue;
      }
      timeline.commit();
      if (timeline.work() < next_rebalance) continue;
      timeline.rebalance();  // many runs may land in one bucket, which makes edits slow
      next_rebalance = timeline.work() + 4 * std::int64_t{timeline.size()};
    }
  }
  return timeline.steps();
}

}  // namespace remate
