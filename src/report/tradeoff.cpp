#include "report/tradeoff.hpp"

#include <algorithm>
#include <set>

#include "planner/planner.hpp"

namespace remate {
namespace {

constexpr int spaced_budgets = 7;
constexpr std::size_t most_ops_for_smallest = 20'000;  // no time limit cuts that search short

std::vector<Plan> baseline_plans(const Graph& graph, PlanOptions options) {
  std::vector<Plan> plans;
  for (const char* solver : {"chen-sqrt", "chen-greedy", "revolve", "speed", "memory"}) {
    options.solver = solver;
    try {
      plans.push_back(plan(graph, {.kind = Budget::Kind::none}, options));
    } catch (const InputError&) {  // the rule does not take this graph
    }
  }
  return plans;
}

// The budgets are closer together at the tight end, where the curve bends.
std::set<Bytes> choose_budgets(Bytes lowest, Bytes plain_peak) {
  std::set<Bytes> budgets{std::max<Bytes>(1, plain_peak)};
  for (int index = 0; index < spaced_budgets; ++index) {
    const double part = 1.0 * index / spaced_budgets;
    const auto above = static_cast<Bytes>((plain_peak - lowest) * part * (1 + part) / 2);
    budgets.insert(std::max<Bytes>(1, lowest + above));
  }
  return budgets;
}

}  // namespace

Tradeoff find_tradeoff(const Graph& graph, const Plan& plan, const PlanOptions& options) {
  PlanOptions each = options;
  if (each.time_limit) *each.time_limit /= spaced_budgets + 1;
  Planner planner(graph, each);

  Tradeoff tradeoff;
  std::vector<Plan> known = baseline_plans(graph, each);
  for (const Plan& rule : known) {
    tradeoff.baselines.push_back({rule.solver, {rule.peak_bytes, rule.overhead}});
  }
  known.push_back(plan);
  if (graph.ops.size() <= most_ops_for_smallest) known.push_back(planner.smallest());

  // A known plan fits each budget, so none is refused.
  Bytes lowest = planner.plain_peak_bytes();
  for (const Plan& start : known) lowest = std::min(lowest, start.peak_bytes);
  std::set<Bytes> budgets = choose_budgets(lowest, planner.plain_peak_bytes());
  if (plan.peak_bytes > 0) budgets.insert(plan.peak_bytes);
  for (const Bytes budget : budgets) {
    const Plan& start = *std::ranges::min_element(known, {}, [&](const Plan& candidate) {
      return std::pair(candidate.peak_bytes > budget, candidate.overhead);
    });
    planner.restart_clock();
    known.push_back(planner.plan(budget, {start.steps}));
    tradeoff.found.push_back({budget, known.back().overhead});
    tradeoff.bound.push_back({budget, known.back().overhead_bound});
  }
  // What is proven for a budget holds for every tighter one.
  for (std::size_t index = tradeoff.bound.size() - 1; index-- > 0;) {
    double& overhead = tradeoff.bound[index].overhead;
    overhead = std::max(overhead, tradeoff.bound[index + 1].overhead);
  }
  return tradeoff;
}

}  // namespace remate
