// The answer to "will it fit?", which both front ends give.
#pragma once

#include <optional>
#include <string>

#include "report/occupancy.hpp"

namespace remate {

struct Estimate {
  std::string device;
  Bytes budget = 0;
  bool fits = false;
  Bytes smallest_budget = 0;
  Bytes plain_peak = 0;
  // The following describe the plan within the budget, or the smallest plan if none fits.
  Bytes peak = 0;
  double slowdown = 0;
  RoleBytes by_owner{};  // at its peak
  RoleBytes plain_by_owner{};
};

struct PlanOfGraph {
  const Graph& graph;
  const Plan& plan;
};

// The three plans may have different graphs, since a tighter budget splits a step more finely.
Estimate make_estimate(std::string device, Bytes budget, const PlanOfGraph& plain,
                       const PlanOfGraph& smallest, const std::optional<PlanOfGraph>& within);

// The budget in bytes. It must not be "auto".
Bytes budget_bytes(const Budget& budget, Bytes plain_peak, Bytes smallest_budget);

// The rows in `more` are added to the estimate's own.
std::string estimate_table(const Estimate& estimate,
                           const std::vector<std::pair<std::string, std::string>>& more = {});

}  // namespace remate
