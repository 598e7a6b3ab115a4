#include "planner/offloading.hpp"

#include <algorithm>
#include <limits>
#include <set>

#include "graph/structure.hpp"
#include "offload/placement.hpp"
#include "planner/refusal.hpp"

namespace remate {
namespace {

constexpr double negligible_overhead = 0.01;
constexpr int most_searches = 4;

enum class Away : std::uint8_t { nothing, residents, everything };

// Returns the graph with the `away` tensors taking memory only while an op uses them. `is_hopeful`
// assumes that all their reuses happen, so that no plan with moves needs less than that graph.
Graph with_away(Graph graph, Away away, bool is_hopeful = false) {
  graph.bandwidth.reset();
  const std::vector<OpId> producer = producers(graph);
  const auto is_away = [&](TensorId id) {
    const bool is_meant =
        away == Away::everything || (away == Away::residents && producer[id] == no_op);
    return is_meant && graph.tensors[id].movable;
  };
  for (Op& op : graph.ops) {
    std::set<TensorId> used(op.inputs.begin(), op.inputs.end());
    used.insert(op.outputs.begin(), op.outputs.end());
    used.insert(op.overwrites.begin(), op.overwrites.end());
    for (const TensorId id : used) op.workspace += is_away(id) ? graph.tensors[id].bytes : 0;
    std::erase_if(op.reuses, [&](const Reuse& pair) {
      if (!is_away(pair.input) && !is_away(pair.output)) return false;
      if (is_hopeful) {
        op.workspace -= std::min(graph.tensors[pair.input].bytes, graph.tensors[pair.output].bytes);
      }
      return true;
    });
  }
  for (TensorId id = 0; id < std::ssize(graph.tensors); ++id) {
    if (is_away(id)) graph.tensors[id].bytes = 0;
  }
  return graph;
}

PlanOptions for_each_search(PlanOptions options) {
  if (options.time_limit) *options.time_limit /= most_searches;
  options.prove = false;
  return options;
}

}  // namespace

Bytes least_peak(const Graph& graph) {
  if (!graph.bandwidth) return largest_op_memory(make_problem(graph));
  return largest_op_memory(make_problem(with_away(graph, Away::everything, true)));
}

OffloadPlanner::OffloadPlanner(const Graph& graph, const PlanOptions& options)
    : graph_(graph),
      options_(for_each_search(options)),
      all_present_(with_away(graph, Away::nothing), options_),
      residents_away_(with_away(graph, Away::residents), options_),
      all_away_(with_away(graph, Away::everything), options_) {}

const Plan& OffloadPlanner::smallest() {
  if (!smallest_) set_smallest(all_away_.planner.smallest().steps);
  return *smallest_;  // NOLINT(bugprone-unchecked-optional-access)
}

void OffloadPlanner::set_smallest(const Steps& steps) {
  smallest_ = plan_with_moves(graph_, steps, plan_with_moves(graph_, steps, 0).peak_bytes);
}

// The resident bytes that cannot all stay are loaded in each step, which takes at least that long.
double OffloadPlanner::least_waiting(Bytes budget) const {
  const std::vector<OpId> producer = producers(graph_);
  const std::vector<std::vector<OpId>> read_by = readers(graph_);
  Bytes bytes = -budget;
  for (TensorId id = 0; id < std::ssize(graph_.tensors); ++id) {
    const Tensor& tensor = graph_.tensors[id];
    if (producer[id] == no_op && !(tensor.movable && read_by[id].empty())) bytes += tensor.bytes;
  }
  double cost = 0;
  for (const Op& op : graph_.ops) cost += op.cost;
  return cost > 0 ? bytes / graph_.bandwidth->load / cost - 1 : 0;
}

Plan OffloadPlanner::plan(Bytes budget, const std::vector<Steps>& seeds, bool is_tentative) {
  const auto refusal = [&](bool is_proven) {
    if (is_tentative) return BudgetError("the search found no plan", 0);
    return refuse_budget(graph_, budget, smallest(), is_proven);
  };
  const Bound bound =
      Variant(with_away(graph_, Away::everything, true), options_).planner.bound_for(budget);
  if (bound.peak_bytes > budget) throw refusal(true);
  const double least_overhead = std::max(bound.overhead, least_waiting(budget));

  std::optional<Plan> best;
  const auto consider = [&](const Steps& steps) {
    Plan plan = plan_with_moves(graph_, steps, budget);
    if (plan.peak_bytes <= budget && (!best || plan.cost < best->cost)) best = std::move(plan);
  };
  const auto search = [&](Variant& variant, Bytes own_budget) {
    if (best && best->overhead <= least_overhead + negligible_overhead) return;
    if (own_budget >= variant.planner.plain_peak_bytes()) return;
    variant.planner.restart_clock();
    const double most = best ? best->overhead : std::numeric_limits<double>::infinity();
    if (const auto steps = variant.planner.attempt(own_budget, most)) consider(*steps);
  };
  consider(plain_steps(graph_));
  for (const Steps& steps : seeds) consider(steps);
  search(all_present_, budget);
  // Residents that stay or are in transit take room from the activations, so try a lower budget.
  const Bytes least = largest_op_memory(make_problem(residents_away_.graph));
  const Bytes top = residents_away_.planner.plain_peak_bytes();
  if (budget > least) search(residents_away_, std::min(budget, top) * 3 / 4 + least / 4);
  search(residents_away_, std::max(budget, least) / 2 + top / 2);
  search(all_away_, budget);
  if ((!best && !is_tentative) || smallest_) consider(smallest().steps);
  if (!best) throw refusal(false);
  best->budget_bytes = budget;
  best->overhead_bound = least_overhead;
  return *best;
}

}  // namespace remate
