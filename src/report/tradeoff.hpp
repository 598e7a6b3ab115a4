// The figures behind a report's memory/time curve.
#pragma once

#include <string>
#include <vector>

#include "remate/plan.hpp"

namespace remate {

struct TradeoffPoint {
  Bytes bytes = 0;
  double overhead = 0;
};

struct RulePoint {
  std::string solver;
  TradeoffPoint point;
};

struct Tradeoff {
  std::vector<TradeoffPoint> found;  // by budget, the tightest first
  std::vector<TradeoffPoint> bound;  // at the same budgets
  std::vector<RulePoint> baselines;  // each rule's own schedule, if it takes this graph
};

// Plans from the smallest budget found up to the plain peak. The options'
// time limit is shared among the budgets.
Tradeoff find_tradeoff(const Graph& graph, const Plan& plan, const PlanOptions& options);

}  // namespace remate
