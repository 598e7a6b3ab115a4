#include "batch/search.hpp"

#include <fmt/format.h>

#include <algorithm>

#include "graph/structure.hpp"
#include "graph/text.hpp"
#include "planner/planner.hpp"
#include "planner/refusal.hpp"
#include "schedule/problem.hpp"
#include "schedule/simulate.hpp"

namespace remate {
namespace {

constexpr int usual_plan_count = 8;
constexpr int rounds_of_smallest = 3;

// The largest batch at which these steps fit.
BatchSize reach_of(const BatchScaling& scaling, const Steps& steps, Bytes budget) {
  const auto fits = [&](BatchSize batch) {
    return simulate(scaling.at(batch), steps).peak_bytes <= budget;
  };
  BatchSize low = 0;
  BatchSize high = 1;
  for (; fits(high); high *= 2) {
    if (high == max_batch) {
      throw InputError(
          fmt::format("even a batch of {} fits: the step's memory hardly depends "
                      "on the batch size",
                      max_batch));
    }
    low = high;
  }
  while (high - low > 1) {
    const BatchSize middle = (low + high) / 2;
    (fits(middle) ? low : high) = middle;
  }
  return low;
}

class Search {
 public:
  Search(const BatchScaling& scaling, Bytes budget, PlanOptions options)
      : scaling_(scaling), budget_(budget), options_(std::move(options)) {
    if (options_.time_limit) *options_.time_limit /= usual_plan_count;
  }

  // Seeks the largest batch whose smallest plan fits. Each such plan's reach is the next to try.
  std::pair<BatchSize, Plan> tightest(BatchSize plain_batch) const {
    std::pair<BatchSize, Plan> best{plain_batch, {}};
    BatchSize refused = max_batch + 1;
    BatchSize batch = std::max<BatchSize>(1, 2 * plain_batch);
    for (int round = 0; batch > best.first; ++round) {
      const Graph graph = scaling_.at(batch);
      const Plan smallest = Planner(graph, options_).smallest();
      const bool fits = smallest.peak_bytes <= budget_;
      if (fits) best = {batch, smallest};
      if (fits && round + 1 >= rounds_of_smallest) break;
      if (!fits) refused = batch;
      batch = std::min(reach_of(scaling_, smallest.steps, budget_), refused - 1);
    }
    return best;
  }

  // `fallback` must fit, so that this cannot fail.
  Plan cheapest(BatchSize batch, const Steps& fallback) const {
    const Graph graph = scaling_.at(batch);
    return Planner(graph, options_).plan(budget_, {fallback});
  }

 private:
  const BatchScaling& scaling_;
  Bytes budget_;
  PlanOptions options_;
};

[[noreturn]] void refuse_one_sample(const BatchScaling& scaling, Bytes budget,
                                    const PlanOptions& options) {
  const Graph graph = scaling.at(1);
  Planner planner(graph, options);
  const Plan& smallest = planner.smallest();
  if (smallest.peak_bytes > budget) {
    const BudgetError error = refuse_budget(graph, budget, smallest, false);
    throw BudgetError(fmt::format("even for a batch of 1, {}", error.what()), smallest.peak_bytes);
  }
  throw BudgetError(
      fmt::format("even a batch of 1 needs an overhead of {:.2f} to fit in {}: raise max_overhead, "
                  "or the budget to {} bytes",
                  planner.plan(budget).overhead, format_bytes(budget), smallest.plain_peak_bytes),
      smallest.plain_peak_bytes);
}

}  // namespace

BatchLimit largest_batch(const BatchScaling& scaling, Bytes budget,
                         std::optional<double> max_overhead, const PlanOptions& options) {
  if (max_overhead && !(*max_overhead >= 0)) {
    throw InputError(fmt::format("max_overhead must be zero or more, not {}", *max_overhead));
  }
  check_options(options);
  const Search search(scaling, budget, options);
  const BatchSize plain_batch = reach_of(scaling, plain_steps(scaling.at(1)), budget);
  const auto [ceiling, tightest] = search.tightest(plain_batch);
  if (!max_overhead || tightest.overhead <= *max_overhead) {
    return {ceiling, plain_batch, tightest.overhead};
  }

  BatchLimit best{plain_batch, plain_batch};
  for (BatchSize refused = ceiling + 1; refused - best.batch > 1 + best.batch / 100;) {
    const BatchSize batch = (best.batch + refused) / 2;
    const double overhead = search.cheapest(batch, tightest.steps).overhead;
    if (overhead <= *max_overhead) {
      best = {batch, plain_batch, overhead};
    } else {
      refused = batch;
    }
  }
  return best;
}

BatchLimit safe_largest_batch(const BatchScaling& scaling, Bytes budget,
                              std::optional<double> max_overhead, const PlanOptions& options) {
  for (const Bytes usable : {budget - budget / 100, budget}) {
    const BatchLimit limit = largest_batch(scaling, usable, max_overhead, options);
    if (limit.batch > 0) return limit;
  }
  refuse_one_sample(scaling, budget, options);
}

BatchLimit estimate_largest_batch(const Graph& graph, BatchSize batch, const Plan& smallest,
                                  Bytes budget) {
  const BatchScaling scaling(graph, batch);
  const BatchSize plain_batch = reach_of(scaling, plain_steps(graph), budget);
  return {std::max(plain_batch, reach_of(scaling, smallest.steps, budget)), plain_batch,
          smallest.overhead};
}

BatchSize advise_smaller_batch(const Graph& graph, BatchSize batch, const Plan& smallest,
                               Bytes budget) {
  const BatchScaling scaling(graph, batch);
  BatchSize low = 0;
  for (BatchSize high = batch; high - low > 1;) {
    const BatchSize middle = (low + high) / 2;
    (simulate(scaling.at(middle), smallest.steps).peak_bytes <= budget ? low : high) = middle;
  }
  // Workspace is only roughly in proportion, and the smaller batch has a search of its own.
  return low - low / 64;
}

Bytes least_for_one_sample(const Graph& graph, BatchSize batch) {
  Graph one = BatchScaling(graph, batch).at(1);
  for (Op& op : one.ops) op.workspace = 0;
  return largest_op_memory(make_problem(one));
}

}  // namespace remate
