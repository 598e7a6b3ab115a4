// Chooses a step's plan. What forward takes depends on what it keeps, so that takes a few rounds.
#pragma once

#include "runtime/step_planner.hpp"
#include "tape/step_graph.hpp"

namespace remate::tape {

struct PlanRequest {
  std::shared_ptr<const Graph> graph;
  std::optional<std::vector<std::vector<OpId>>> orders;  // the plan is to be one of these
  Revision revision;
  bool wants_smallest = false;  // the plan with the lowest peak, whatever the budget
  // The plan is for this budget if one fits, and is else the smallest. The user's stays as it is.
  std::optional<Bytes> own_budget;
};

// Throws BudgetError.
using FindPlan = std::function<Plan(const PlanRequest&)>;

struct Choice {
  Schedule best;    // for later steps
  Schedule usable;  // with the cells that are at hand
};

Choice choose(const StepGraph& source, const Forward& forward, bool is_sharded,
              const FindPlan& find_plan);

}  // namespace remate::tape
