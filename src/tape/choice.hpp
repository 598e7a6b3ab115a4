// Chooses a step's plan. Forward's memory depends on what the plan keeps, and the plan depends on
// forward's memory, so the choice takes a few rounds.
#pragma once

#include "runtime/step_planner.hpp"
#include "tape/step_graph.hpp"

namespace remate::tape {

struct PlanRequest {
  std::shared_ptr<const Graph> graph;
  std::optional<std::vector<std::vector<OpId>>> orders;  // if set, choose among these orders
  Revision revision;
  bool wants_smallest = false;  // asks for the plan with the lowest peak, whatever the budget
  // Asks for a plan within this budget, or else the smallest. The user's budget is not changed.
  std::optional<Bytes> own_budget;
};

// Throws BudgetError.
using FindPlan = std::function<Plan(const PlanRequest&)>;

struct Choice {
  Schedule best;    // for later steps
  Schedule usable;  // for this step, given what its forward kept and what is still a guess
  // Forward went over the budget, since a call took more than was guessed.
  bool has_overshot = false;
};

Choice choose(const StepGraph& source, const Forward& forward, bool is_sharded,
              const FindPlan& find_plan);

}  // namespace remate::tape
