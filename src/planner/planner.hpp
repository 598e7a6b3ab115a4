// From a budget and options to a verified plan.
#pragma once

#include <memory>
#include <optional>
#include <vector>

#include "planner/solvers.hpp"
#include "remate/plan.hpp"

namespace remate {

class OffloadPlanner;

// Plans one graph for any number of budgets. The graph must outlive it.
class Planner {
 public:
  // Throws InputError for a bad graph or option. The first plan's time limit counts from here.
  Planner(const Graph& graph, const PlanOptions& options);
  Planner(const Planner&) = delete;
  Planner& operator=(const Planner&) = delete;
  ~Planner();

  Bytes plain_peak_bytes() const { return plain_peak_bytes_; }

  // A budget in bytes. `min` takes a search, which no time limit cuts short.
  Bytes resolve(const Budget& budget);

  // With `auto`, never costlier than a seed that fits. Throws BudgetError. A tentative plan does
  // not fall back on the smallest, and its error names no budget.
  Plan plan(Bytes budget, std::vector<Steps> seeds = {}, bool is_tentative = false);

  // Searches once, without moves, unless the bound rules out a fit with less than `most_overhead`.
  std::optional<Steps> attempt(Bytes budget, double most_overhead);
  Bound bound_for(Bytes budget);

  // A classic rule's own schedule, with its peak as the budget.
  Plan plan_without_budget();

  // The solver's plan with the lowest peak.
  const Plan& smallest();
  void set_smallest(Steps steps);

  void restart_clock() { workers_.restart(); }

 private:
  const Problem& problem();
  Task task() { return {graph_, problem(), options_, workers_}; }
  Plan finish(Solution solution, Bytes budget, double overhead_bound) const;

  const Graph& graph_;
  const Solver& solver_;
  PlanOptions options_;
  Workers workers_;
  Bytes plain_peak_bytes_ = 0;
  std::optional<Problem> problem_;
  std::optional<Plan> smallest_;
  std::unique_ptr<OffloadPlanner> offloading_;  // only the default solver makes moves
};

}  // namespace remate
