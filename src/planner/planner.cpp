#include "planner/planner.hpp"

#include <fmt/format.h>

#include <algorithm>
#include <cmath>

#include "graph/limits.hpp"
#include "graph/structure.hpp"
#include "graph/text.hpp"
#include "milp/milp.hpp"
#include "milp/prove.hpp"
#include "planner/offloading.hpp"
#include "planner/refusal.hpp"
#include "schedule/simulate.hpp"

namespace remate {
namespace {

// An integer program may take days to close its gap.
constexpr double default_program_seconds = 60;

Bytes share_of(Bytes plain_peak, double share) {
  if (!(share > 0 && std::isfinite(share))) {
    throw InputError(fmt::format("a budget's share must be more than zero, not {}", share));
  }
  // The small factor keeps 70% of 1000 from landing just under 700.
  const long double bytes = std::floor(share * (1 + 0x1p-52L) * plain_peak);
  return static_cast<Bytes>(std::clamp<long double>(bytes, 1, max_total_bytes));
}

}  // namespace

Planner::Planner(const Graph& graph, const PlanOptions& options)
    : graph_(graph), solver_(find_solver(options.solver)), options_(options), workers_(options_) {
  check_options(options);
  validate(graph);
  if (solver_.method == Solver::Method::program) {
    check_program_size(graph, solver_.name);
    options_.time_limit = options.time_limit.value_or(default_program_seconds);
  }
  plain_peak_bytes_ = simulate(graph, plain_steps(graph)).peak_bytes;
  if (graph.bandwidth && solver_.name == "auto") {
    offloading_ = std::make_unique<OffloadPlanner>(graph, options);
  }
}

Planner::~Planner() = default;

Bytes Planner::resolve(const Budget& budget) {
  switch (budget.kind) {
    case Budget::Kind::bytes:
      if (budget.bytes > 0) return budget.bytes;
      throw InputError(fmt::format("a budget must be more than zero bytes, not {}", budget.bytes));
    case Budget::Kind::share:
      return share_of(plain_peak_bytes_, budget.share);
    case Budget::Kind::smallest:
      return smallest().peak_bytes;
    case Budget::Kind::none:
      throw InputError(fmt::format("solver {} needs a budget", quote(solver_.name)));
    case Budget::Kind::automatic:
      break;
  }
  throw InputError(
      "budget 'auto' means a device's free memory, which only a front end knows: write bytes "
      "(8e9), a size (8GiB), a share of the plain peak (50%) or min");
}

Plan Planner::plan(Bytes budget, std::vector<Steps> seeds, bool is_tentative) {
  // A rule's schedule is what was asked for, even where the plain step would fit.
  if (budget >= plain_peak_bytes_ && solver_.method != Solver::Method::rule) {
    Solution plain{plain_steps(graph_)};
    if (solver_.name == "milp") plain.gap = 0;
    return finish(std::move(plain), budget, 0);
  }
  if (offloading_) return offloading_->plan(budget, seeds, is_tentative);

  const Bound bound = bound_for(budget);
  const bool impossible = bound.peak_bytes > budget;
  const auto solve = [&] {
    if (smallest_ && smallest_->peak_bytes <= budget) seeds.push_back(smallest_->steps);
    workers_.begin_phase(0.9, Workers::TimeLimit::heeded);
    return solver_.solve({task(), budget, bound, seeds});
  };
  std::optional<Solution> found = impossible ? std::nullopt : solve();
  if (!found && is_tentative) throw BudgetError("the search found no plan", 0);
  // The smallest plan is the same on every run, so each budget from its peak up always works.
  if (!found && smallest().peak_bytes <= budget) {
    found = solve().value_or(Solution{smallest().steps});
  }
  if (!found) throw refuse_budget(graph_, budget, smallest(), impossible && !graph_.bandwidth);
  return finish(std::move(*found), budget, bound.overhead);
}

std::optional<Steps> Planner::attempt(Bytes budget, double most_overhead) {
  const Bound bound = bound_for(budget);
  if (bound.peak_bytes > budget || bound.overhead >= most_overhead) return std::nullopt;
  workers_.begin_phase(0.9, Workers::TimeLimit::heeded);
  std::optional<Solution> found = solver_.solve({task(), budget, bound, {}});
  return found ? std::optional(std::move(found->steps)) : std::nullopt;
}

Plan Planner::plan_without_budget() {
  if (solver_.method != Solver::Method::rule) return plan(resolve({.kind = Budget::Kind::none}));
  Plan result = finish({solver_.own_schedule(task())}, 0, 0);
  result.budget_bytes = result.peak_bytes;
  if (!graph_.bandwidth) result.overhead_bound = bound_for(result.peak_bytes).overhead;
  return result;
}

const Problem& Planner::problem() {
  if (!problem_) {
    workers_.run(1, [&](int) { problem_ = make_problem(graph_); });
    workers_.reserve_as_long_again();  // for verifying the plan
  }
  return *problem_;
}

const Plan& Planner::smallest() {
  if (offloading_) return offloading_->smallest();
  if (!smallest_) {
    workers_.begin_phase(0.5, Workers::TimeLimit::ignored);
    smallest_ = finish({solver_.smallest(task())}, 0, 0);
    workers_.begin_phase(0, Workers::TimeLimit::heeded);
  }
  return *smallest_;
}

void Planner::set_smallest(Steps steps) {
  if (offloading_) return offloading_->set_smallest(steps);
  smallest_ = finish({std::move(steps)}, 0, 0);
}

Bound Planner::bound_for(Bytes budget) {
  if (budget >= plain_peak_bytes_) return {};
  Bound bound = prove_bound(problem(), budget, workers_);
  if (options_.prove && bound.peak_bytes <= budget) {
    bound.overhead = tighten_bound(problem(), budget, bound, workers_);
  }
  return bound;
}

Plan Planner::finish(Solution solution, Bytes budget, double overhead_bound) const {
  Plan checked = verify(graph_, {.steps = std::move(solution.steps),
                                 .budget_bytes = budget,
                                 .solver = options_.solver,
                                 .gap = solution.gap});
  checked.overhead_bound = graph_.bandwidth ? 0 : overhead_bound;  // moves might do better
  return checked;
}

Plan plan(const Graph& graph, const Budget& budget, const PlanOptions& options) {
  Planner planner(graph, options);
  if (budget.kind == Budget::Kind::none) return planner.plan_without_budget();
  return planner.plan(planner.resolve(budget));
}

}  // namespace remate
