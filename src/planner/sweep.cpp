#include "planner/sweep.hpp"

#include <functional>
#include <set>

#include "planner/planner.hpp"

namespace remate {
namespace {

std::vector<SweepPoint> sweep_over(const Graph& graph, const PlanOptions& options,
                                   const std::function<std::set<Bytes>(Planner&)>& find_budgets) {
  std::vector<SweepPoint> curve;
  std::set<Bytes> budgets;
  PlanOptions each = options;
  if (options.on_progress) {
    each.on_progress = [&](const Progress& progress) {
      const double points_done = static_cast<double>(curve.size()) + progress.fraction;
      options.on_progress({.fraction = budgets.empty() ? 0 : points_done / budgets.size()});
    };
  }
  Planner planner(graph, each);
  budgets = find_budgets(planner);
  std::vector<Steps> seeds;
  for (const Bytes budget : budgets) {
    SweepPoint point{.budget_bytes = budget, .plain_peak_bytes = planner.plain_peak_bytes()};
    planner.restart_clock();
    try {
      point.plan = planner.plan(budget, seeds);
      seeds = {point.plan->steps};
    } catch (const BudgetError& error) {
      point.proven_impossible = error.proven_impossible();
    }
    curve.push_back(std::move(point));
  }
  return curve;
}

}  // namespace

std::vector<SweepPoint> sweep(const Graph& graph, std::span<const Budget> budgets,
                              const PlanOptions& options) {
  return sweep_over(graph, options, [&](Planner& planner) {
    std::set<Bytes> sizes;
    for (const Budget& budget : budgets) sizes.insert(planner.resolve(budget));
    return sizes;
  });
}

std::vector<SweepPoint> sweep(const Graph& graph, int points, const PlanOptions& options) {
  return sweep_over(graph, options, [&](Planner& planner) {
    const Bytes smallest = planner.resolve({.kind = Budget::Kind::smallest});
    const long double range = planner.plain_peak_bytes() - smallest;
    std::set<Bytes> sizes{planner.plain_peak_bytes()};
    for (int point = 0; point + 1 < points; ++point) {
      sizes.insert(smallest + static_cast<Bytes>(range * point / (points - 1)));
    }
    return sizes;
  });
}

}  // namespace remate
