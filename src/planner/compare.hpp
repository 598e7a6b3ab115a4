// Every solver at one budget.
#pragma once

#include <optional>
#include <span>
#include <string>
#include <vector>

#include "remate/plan.hpp"

namespace remate {

struct Contender {
  std::string solver;
  std::string candidates;    // empty unless the solver takes them
  std::optional<Plan> plan;  // for a rule that does not fit, its smallest plan
  std::string status;        // fits, over budget, none found, impossible or refused
  std::string reason;        // why it was refused
  double seconds = 0;
};

struct Comparison {
  Bytes budget_bytes = 0;
  Bytes plain_peak_bytes = 0;
  std::vector<Contender> contenders;
};

// Empty `names` means every solver, `keep` only if the options have its list. A budget of `min` is
// resolved by the `auto` solver. The time limit applies to each solver.
Comparison compare(const Graph& graph, const Budget& budget, std::span<const std::string> names,
                   const PlanOptions& options);

}  // namespace remate
