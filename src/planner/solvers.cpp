#include "planner/solvers.hpp"

#include <fmt/format.h>
#include <fmt/ranges.h>

#include <algorithm>
#include <array>
#include <limits>

#include "baselines/baselines.hpp"
#include "graph/structure.hpp"
#include "graph/text.hpp"
#include "milp/highs.hpp"
#include "milp/milp.hpp"
#include "milp/stages.hpp"
#include "search/search.hpp"

namespace remate {
namespace {

constexpr double any_overhead = std::numeric_limits<double>::infinity();
constexpr Bytes no_room = -1;

// Some rules are quadratic. No schedule grows by more steps than this.
constexpr std::size_t most_repeats = 8'000'000;

// `min` takes no rule's schedule that is more than this many times as long as the plain step.
constexpr std::size_t longest_for_min = 4;

// The rules check a search that has used up the time, so they may run a little over it.
constexpr double rules_time_share = 1.04;
constexpr double warm_start_time_share = 0.25;

Limits usual_limits(const Task& task, double overhead = any_overhead) {
  return {.steps = task.problem.ops.size() + most_repeats, .overhead = overhead};
}

Contest hold_contest(const Task& task, Baseline baseline, std::optional<Bytes> budget,
                     Limits limits) {
  Contest contest(task.problem, budget, limits, [&workers = task.workers] {
    return workers.cancelled() ||
           (workers.has_plan() && workers.share_of_time_used() > rules_time_share);
  });
  task.workers.run(1, [&](int) {
    baseline({task.graph, task.problem, find_forward(task.graph, task.problem), task.options},
             contest);
  });
  return contest;
}

// With `no_room` the rule uses the setting with the lowest peak. Without a budget it uses its own
// setting, if it has one.
Steps lowest_of_rule(const Task& task, Baseline baseline, std::optional<Bytes> budget) {
  const Contest contest = hold_contest(task, baseline, budget, usual_limits(task));
  if (const std::optional<Entry>& smallest = contest.smallest()) return smallest->steps;
  throw InputError(fmt::format("solver {} would repeat ops more than {} times: use solver 'auto'",
                               quote(task.options.solver), most_repeats));
}

std::optional<Solution> solve_by_rule(const Request& request, Baseline baseline, double overhead) {
  const Contest contest =
      hold_contest(request, baseline, request.budget, usual_limits(request, overhead));
  const std::optional<Entry>& cheapest = contest.cheapest();
  if (!cheapest || cheapest->overhead >= overhead) return std::nullopt;
  return Solution{cheapest->steps};
}

template <Baseline Enter>
constexpr Solver rule(std::string_view name) {
  return {name, Solver::Method::rule,
          [](const Request& request) { return solve_by_rule(request, Enter, any_overhead); },
          [](const Task& task) { return lowest_of_rule(task, Enter, no_room); },
          [](const Task& task) { return lowest_of_rule(task, Enter, std::nullopt); }};
}

// The rules come second, so that each gives up as soon as it costs more than the search's plan.
std::optional<Solution> solve_by_search(const Request& request) {
  Candidate found = search(request.problem, request.budget, request.bound, request.seeds,
                           request.options.seed, request.workers);
  if (found.peak_bytes > request.budget) {
    return solve_by_rule(request, enter_every_baseline, any_overhead);
  }
  const double overhead = overhead_of(request.problem, found.steps);
  if (overhead > request.bound.overhead) {
    if (auto better = solve_by_rule(request, enter_every_baseline, overhead)) return better;
  }
  return Solution{std::move(found.steps)};
}

void take_if_lower(const Problem& problem, Steps other, Steps& lowest) {
  if (peak_of(problem, other) < peak_of(problem, lowest)) lowest = std::move(other);
}

Steps lowest_of_rules(const Task& task, Limits limits) {
  Steps lowest = plain_steps(task.graph);
  const Contest contest = hold_contest(task, enter_every_baseline, no_room, limits);
  if (const std::optional<Entry>& smallest = contest.smallest()) {
    take_if_lower(task.problem, smallest->steps, lowest);
  }
  return lowest;
}

Steps smallest_by_search(const Task& task) {
  Steps lowest = plain_steps(task.graph);
  if (largest_op_memory(task.problem) >= peak_of(task.problem, lowest)) return lowest;
  take_if_lower(task.problem, search_smallest(task.problem, task.workers).steps, lowest);
  const Limits limits{.steps = longest_for_min * task.problem.ops.size(), .overhead = any_overhead};
  take_if_lower(task.problem, lowest_of_rules(task, limits), lowest);
  return lowest;
}

// Runs the default planner on a share of the time, with first runs kept in the plain order.
std::optional<Steps> search_in_order(const Request& request, double& staged_bound) {
  struct OutOfTime {};
  PlanOptions options{.time_limit = warm_start_time_share * request.options.time_limit.value_or(1),
                      .threads = request.options.threads,
                      .seed = request.options.seed};
  options.on_progress = [&](const Progress&) {
    if (request.options.on_progress) request.options.on_progress({});
    if (request.workers.share_of_time_used() > 2 * warm_start_time_share) throw OutOfTime{};
  };
  Workers workers(options);
  const Problem problem = in_plain_order(request.problem);
  try {
    const Bound bound = prove_bound(problem, request.budget, workers);
    if (bound.peak_bytes > request.budget) return std::nullopt;
    staged_bound = bound.overhead;
    return search(problem, request.budget, bound, request.seeds, options.seed, workers).steps;
  } catch (const OutOfTime&) {
    return std::nullopt;
  }
}

std::optional<Solution> solve_by_milp(const Request& request) {
  double bound = request.bound.overhead;
  std::vector<Steps> starts = request.seeds;
  if (auto ruled = solve_by_rule(request, enter_every_baseline, any_overhead)) {
    starts.push_back(std::move(ruled->steps));
  }
  if (auto searched = search_in_order(request, bound)) starts.push_back(std::move(*searched));
  std::optional<StagedPlan> found =
      solve_stages(request.problem, request.budget, starts, request.workers);
  if (!found) return std::nullopt;
  const double open = found->overhead - std::max(bound, found->overhead_bound);
  return Solution{std::move(found->steps), std::max(0.0, open / (1 + found->overhead))};
}

Steps smallest_in_stages(const Task& task) {
  Steps lowest = plain_steps(task.graph);
  const Steps ruled = lowest_of_rules(task, usual_limits(task));
  take_if_lower(task.problem, Stages(task.problem).restage(ruled), lowest);
  return lowest;
}

std::optional<Solution> solve_by_rounding(const Request& request) {
  std::optional<Steps> steps =
      round_within(request.problem, request.budget, request.options, request.workers);
  if (!steps) return std::nullopt;
  return Solution{std::move(*steps)};
}

Steps smallest_by_rounding(const Task& task) {
  const Bytes reachable = peak_of(task.problem, smallest_in_stages(task));
  task.workers.begin_phase(0.5, Workers::TimeLimit::heeded);  // the limit on HiGHS is hard
  return round_lowest(task.problem, reachable, task.options, task.workers);
}

constexpr std::array table{
    Solver{"auto", Solver::Method::search, solve_by_search, smallest_by_search},
    Solver{"milp", Solver::Method::program, solve_by_milp, smallest_in_stages},
    Solver{"lp-rounding", Solver::Method::program, solve_by_rounding, smallest_by_rounding},
    rule<enter_chen_sqrt>("chen-sqrt"),
    rule<enter_chen_greedy>("chen-greedy"),
    rule<enter_revolve>("revolve"),
    rule<enter_keep_all>("keep-all"),
    rule<enter_keep_none>("keep-none"),
    rule<enter_speed>("speed"),
    rule<enter_memory>("memory"),
    rule<enter_keep_list>("keep")};

void check_solver_options(const PlanOptions& options) {
  const auto only_for = [&](bool given, std::string_view option,
                            const std::vector<std::string_view>& names) {
    if (!given || std::ranges::count(names, options.solver) > 0) return;
    throw InputError(fmt::format("{} is for solver '{}', not for {}", option,
                                 fmt::join(names, "' or '"), quote(options.solver)));
  };
  only_for(options.candidates.has_value(), "a choice of candidates", {"chen-sqrt", "chen-greedy"});
  only_for(options.segment_bytes.has_value(), "a segment size", {"chen-greedy"});
  only_for(options.snapshots.has_value(), "a number of snapshots", {"revolve"});
  only_for(!options.keep.empty(), "a list of names to keep", {"keep"});
  only_for(options.threshold.has_value(), "a threshold", {"lp-rounding"});
  only_for(options.random_rounding, "random rounding", {"lp-rounding"});
  if (options.solver == "keep" && options.keep.empty()) {
    throw InputError("solver 'keep' needs the names of the tensors or ops to keep");
  }
  if (options.segment_bytes && *options.segment_bytes < 0) {
    throw InputError(
        fmt::format("the segment size cannot be negative: {} bytes", *options.segment_bytes));
  }
  if (options.snapshots && *options.snapshots < 1) {
    throw InputError(fmt::format("revolve needs at least 1 snapshot, not {}", *options.snapshots));
  }
  if (options.threshold && !(*options.threshold > 0 && *options.threshold <= 1)) {
    throw InputError(
        fmt::format("the threshold must be more than 0 and at most 1, not {}", *options.threshold));
  }
  if (options.threshold && options.random_rounding) {
    throw InputError("round at a threshold or at random, not both");
  }
}

}  // namespace

std::span<const Solver> solvers() {
  return table;
}

const Solver& find_solver(std::string_view name) {
  std::vector<std::string_view> names;
  for (const Solver& solver : solvers()) {
    if (solver.name == name) return solver;
    names.push_back(solver.name);
  }
  throw InputError(
      fmt::format("unknown solver {}: choose from {}", quote(name), fmt::join(names, ", ")));
}

Candidates parse_candidates(std::string_view text) {
  if (text == "articulation") return Candidates::articulation;
  if (text == "linear") return Candidates::linear;
  throw InputError(
      fmt::format("unknown candidates {}: choose articulation or linear", quote(text)));
}

void check_options(const PlanOptions& options) {
  const Solver& solver = find_solver(options.solver);
  if (options.time_limit && !(*options.time_limit > 0)) {
    throw InputError(
        fmt::format("the time limit must be more than zero seconds, not {}", *options.time_limit));
  }
  if (options.threads < 0) {
    throw InputError(
        fmt::format("threads must be at least 1, or 0 for all cores, not {}", options.threads));
  }
  check_solver_options(options);
  if (solver.method == Solver::Method::program || options.prove) require_highs();
}

}  // namespace remate
