#include "milp/milp.hpp"

#include <fmt/format.h>

#include <algorithm>
#include <array>
#include <numeric>
#include <utility>

#include "baselines/contest.hpp"
#include "graph/text.hpp"
#include "milp/formulation.hpp"
#include "milp/highs.hpp"
#include "search/random.hpp"

namespace remate {
namespace {

// The program grows with the square of this. Checkmate's largest graph had 353.
constexpr std::size_t most_ops = 400;

// The rest of the time limit is for ending HiGHS and checking the plan.
constexpr double share_of_time_limit = 0.98;

// HiGHS's tolerances may let a plan through that is some bytes over. Each retry has less room.
constexpr std::array retry_margins{0.0, 1e-5, 1e-3};

// Rounding raises the peak, so the relaxation gets these shares of the room, Checkmate's first.
// Those after the first two are tried only while nothing fits.
constexpr std::array allowances{0.9, 1.0, 0.8, 0.7, 0.5};
constexpr std::size_t allowances_always_tried = 2;
constexpr int thresholds = 50;
constexpr int random_draws = 200;
constexpr double tolerance = 1e-6;

Contest make_contest(const Problem& problem, std::optional<Bytes> budget) {
  return {problem, budget, {.overhead = unbounded}, [] { return false; }};
}

Contest::Verdict enter(Contest& contest, Steps steps) {
  return contest.enter([&](Limits) { return std::move(steps); });
}

bool is_out_of_time(const Workers& workers) {
  return workers.cancelled() || workers.share_of_time_used() > share_of_time_limit;
}

// Solves on a worker, so that the calling thread goes on reporting progress.
Outcome solve_in_time(const IntegerProgram& program, Attempt attempt, Workers& workers) {
  double shown = 0;
  attempt.should_stop = [&] {
    const double used = workers.share_of_time_used();
    workers.advance(used - std::exchange(shown, used));
    return is_out_of_time(workers);
  };
  Outcome outcome;
  shown = workers.share_of_time_used();
  workers.run(1, [&](int) { outcome = solve(program, attempt); });
  return outcome;
}

Bytes with_share_of_room(const Problem& problem, Bytes budget, double share) {
  const auto room = static_cast<double>(budget - problem.resident_bytes);
  return budget - static_cast<Bytes>((1 - share) * room);
}

// Enters each rounding of the relaxation at a budget. False if that has no solution in time.
bool enter_roundings(const Problem& problem, Bytes budget, const PlanOptions& options,
                     Workers& workers, Contest& contest) {
  if (is_out_of_time(workers)) return false;
  const Formulation formulation(problem, budget);
  std::vector<double> columns;
  const auto take = [&](std::span<const double> found) {
    columns.assign(found.begin(), found.end());
  };
  solve_in_time(formulation.program(), {.relaxed = true, .on_solution = take}, workers);
  if (columns.empty()) return false;

  Random random(options.seed);
  const int tries = options.threshold ? 1 : options.random_rounding ? random_draws : thresholds;
  for (int round = 0; round < tries && (round == 0 || !is_out_of_time(workers)); ++round) {
    const double threshold = options.threshold.value_or((round + 1.0) / thresholds);
    Matrix held(problem.ops.size());
    for (OpId stage = 0; stage < problem.op_count(); ++stage) {
      for (TensorId tensor = 0; tensor < problem.tensor_count(); ++tensor) {
        const double share = formulation.held(columns, stage, tensor);
        held[stage].push_back(options.random_rounding ? random.chance(share)
                                                      : share >= threshold - tolerance);
      }
    }
    enter(contest, formulation.stages().complete(held));
  }
  return true;
}

}  // namespace

void check_program_size(const Graph& graph, std::string_view solver) {
  if (graph.ops.size() <= most_ops) return;
  throw InputError(fmt::format(
      "the graph is too large for solver {}: it has {} ops and the limit is {}; use solver 'auto'",
      quote(solver), graph.ops.size(), most_ops));
}

std::optional<StagedPlan> solve_stages(const Problem& problem, Bytes budget,
                                       std::span<const Steps> starts, Workers& workers) {
  Contest contest = make_contest(problem, budget);
  const std::optional<Entry>& best = contest.cheapest();
  const auto consider = [&](Steps steps) {
    const bool fits = enter(contest, std::move(steps)) == Contest::Verdict::fits;
    if (best) workers.report_plan(best->overhead);
    return fits;
  };
  for (const Steps& steps : starts) consider(Stages(problem).restage(steps));

  double bound = 0;
  bool is_proven = false;
  for (const double margin : retry_margins) {
    if (is_out_of_time(workers)) break;
    const Formulation formulation(problem, with_share_of_room(problem, budget, 1 - margin));
    bool last_fits = true;
    Attempt attempt{.on_solution = [&](std::span<const double> columns) {
      last_fits = consider(formulation.schedule_of(columns));
    }};
    if (best) attempt.start = formulation.columns_of(best->steps);
    const Outcome outcome = solve_in_time(formulation.program(), std::move(attempt), workers);
    if (margin == 0 && outcome.bound < unbounded) {
      bound = std::max(0.0, outcome.bound / plain_cost_units);
      is_proven = outcome.optimal && last_fits;
    }
    if (last_fits) break;
  }
  if (!best) return std::nullopt;
  return StagedPlan{best->steps, best->overhead, is_proven ? best->overhead : bound};
}

std::optional<Steps> round_within(const Problem& problem, Bytes budget, const PlanOptions& options,
                                  Workers& workers) {
  Contest contest = make_contest(problem, budget);
  const std::optional<Entry>& best = contest.cheapest();
  double too_tight = 0;
  for (std::size_t at = 0; at < allowances.size() && (at < allowances_always_tried || !best);
       ++at) {
    if (allowances[at] < too_tight) continue;
    const Bytes allowed = with_share_of_room(problem, budget, allowances[at]);
    if (!enter_roundings(problem, allowed, options, workers, contest)) too_tight = allowances[at];
  }
  if (!best) return std::nullopt;
  return best->steps;
}

Steps round_lowest(const Problem& problem, Bytes budget, const PlanOptions& options,
                   Workers& workers) {
  Steps plain(problem.ops.size());
  std::iota(plain.begin(), plain.end(), 0);
  Contest contest = make_contest(problem, std::nullopt);
  enter(contest, plain);
  enter_roundings(problem, budget, options, workers, contest);
  const std::optional<Entry>& lowest = contest.smallest();
  return lowest ? lowest->steps : plain;
}

void export_program(const Graph& graph, Bytes budget, const std::filesystem::path& path) {
  const Problem problem = make_problem(graph);
  if (budget < problem.resident_bytes) {
    throw InputError(fmt::format("a budget of {} bytes does not hold the {} that are resident",
                                 budget, problem.resident_bytes));
  }
  const Formulation formulation(problem, budget);
  IntegerProgram program = formulation.program();
  for (double& cost : program.costs) cost *= 100 / plain_cost_units;
  write_program(program, formulation.column_names(), path);
}

}  // namespace remate
