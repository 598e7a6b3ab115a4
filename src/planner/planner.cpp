#include "planner/planner.hpp"

#include <fmt/format.h>

#include <algorithm>
#include <cmath>

#include "graph/limits.hpp"
#include "graph/structure.hpp"
#include "planner/refusal.hpp"
#include "schedule/simulate.hpp"
#include "search/search.hpp"

namespace remate {
namespace {

Bytes share_of(Bytes plain_peak, double share) {
  if (!(share > 0 && std::isfinite(share))) {
    throw InputError(fmt::format("a budget's share must be more than zero, not {}", share));
  }
  // The small factor keeps 70% of 1000 from landing just under 700.
  const long double bytes = std::floor(share * (1 + 0x1p-52L) * plain_peak);
  return static_cast<Bytes>(std::clamp<long double>(bytes, 1, max_total_bytes));
}

}  // namespace

void check_options(const PlanOptions& options) {
  find_solver(options.solver);
  if (options.time_limit && !(*options.time_limit > 0)) {
    throw InputError(
        fmt::format("the time limit must be more than zero seconds, not {}", *options.time_limit));
  }
  if (options.threads < 0) {
    throw InputError(
        fmt::format("threads must be at least 1, or 0 for all cores, not {}", options.threads));
  }
}

Planner::Planner(const Graph& graph, const PlanOptions& options)
    : graph_(graph), options_(options), solver_(find_solver(options.solver)), workers_(options) {
  check_options(options);
  validate(graph);
  plain_peak_bytes_ = simulate(graph, plain_steps(graph)).peak_bytes;
}

Bytes Planner::resolve(const Budget& budget) {
  switch (budget.kind) {
    case Budget::Kind::bytes:
      if (budget.bytes > 0) return budget.bytes;
      throw InputError(fmt::format("a budget must be more than zero bytes, not {}", budget.bytes));
    case Budget::Kind::share:
      return share_of(plain_peak_bytes_, budget.share);
    case Budget::Kind::smallest:
      return smallest().peak_bytes;
    case Budget::Kind::automatic:
      break;
  }
  throw InputError(
      "budget 'auto' means a device's free memory, which only a front end knows: write bytes "
      "(8e9), a size (8GiB), a share of the plain peak (50%) or min");
}

Plan Planner::plan(Bytes budget, std::vector<Steps> seeds) {
  if (budget >= plain_peak_bytes_) return finish(plain_steps(graph_), budget, 0);

  const Bound bound = prove_bound(problem(), budget, workers_);
  const bool impossible = bound.peak_bytes > budget;
  const auto solve = [&] {
    if (smallest_ && smallest_->peak_bytes <= budget) seeds.push_back(smallest_->steps);
    workers_.begin_phase(0.9, Workers::TimeLimit::heeded);
    return solver_.solve({graph_, problem(), options_, budget, bound, seeds, workers_});
  };
  std::optional<Steps> steps = impossible ? std::nullopt : solve();
  // The smallest plan is the same on every run, so each budget from its peak up always works.
  if (!steps && smallest().peak_bytes <= budget) steps = solve();
  if (!steps) throw refuse_budget(graph_, budget, smallest(), impossible);
  return finish(std::move(*steps), budget, bound.overhead);
}

const Problem& Planner::problem() {
  if (!problem_) {
    workers_.run(1, [&](int) { problem_ = make_problem(graph_); });
    workers_.reserve_as_long_again();  // for verifying the plan
  }
  return *problem_;
}

const Plan& Planner::smallest() {
  if (!smallest_) {
    const bool can_shrink = largest_op_memory(problem()) < plain_peak_bytes_;
    workers_.begin_phase(0.5, Workers::TimeLimit::ignored);
    smallest_ = finish(plain_steps(graph_), 0, 0);
    if (can_shrink) {
      Candidate found = search_smallest(problem(), workers_);
      if (found.peak_bytes < plain_peak_bytes_) smallest_ = finish(std::move(found.steps), 0, 0);
    }
    workers_.begin_phase(0, Workers::TimeLimit::heeded);
  }
  return *smallest_;
}

Plan Planner::finish(Steps steps, Bytes budget, double overhead_bound) const {
  Plan checked = verify(
      graph_, {.steps = std::move(steps), .budget_bytes = budget, .solver = options_.solver});
  checked.overhead_bound = overhead_bound;
  return checked;
}

Plan plan(const Graph& graph, const Budget& budget, const PlanOptions& options) {
  Planner planner(graph, options);
  return planner.plan(planner.resolve(budget));
}

}  // namespace remate
