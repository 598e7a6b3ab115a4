// Plans a graph whose tensors may also leave the device.
//
// The search knows only keeping and recomputing. So it runs on a few graphs in which more and more
// is taken to be away, each schedule gets its moves, and the simulator picks the fastest.
#pragma once

#include "planner/planner.hpp"

namespace remate {

// The memory of the op that needs most, with every other movable tensor away.
Bytes least_peak(const Graph& graph);

class OffloadPlanner {
 public:
  OffloadPlanner(const Graph& graph, const PlanOptions& options);

  // The budget is under the plain peak. Throws BudgetError.
  Plan plan(Bytes budget, const std::vector<Steps>& seeds, bool is_tentative);
  const Plan& smallest();
  void set_smallest(const Steps& steps);

 private:
  // A copy of the graph with some tensors taken to be away, and its planner.
  struct Variant {
    Variant(Graph own, const PlanOptions& options)
        : graph(std::move(own)), planner(graph, options) {}

    Graph graph;
    Planner planner;
  };

  double least_waiting(Bytes budget) const;

  const Graph& graph_;
  PlanOptions options_;
  Variant all_present_, residents_away_, all_away_;
  std::optional<Plan> smallest_;
};

}  // namespace remate
