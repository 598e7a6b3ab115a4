// Plans for a range of budgets.
#pragma once

#include <optional>
#include <span>
#include <vector>

#include "remate/plan.hpp"

namespace remate {

struct SweepPoint {
  Bytes budget_bytes = 0;
  Bytes plain_peak_bytes = 0;
  std::optional<Plan> plan;
  bool proven_impossible = false;
};

// One point for each distinct budget, the tightest first. Each plan seeds the next, so a looser
// budget is never costlier. The time limit is for each point.
std::vector<SweepPoint> sweep(const Graph& graph, std::span<const Budget> budgets,
                              const PlanOptions& options);

// The same for two or more budgets spaced evenly from `min` to the plain peak.
std::vector<SweepPoint> sweep(const Graph& graph, int points, const PlanOptions& options);

}  // namespace remate
