// remate plan
#include <fmt/format.h>

#include <algorithm>
#include <chrono>

#include "files.hpp"
#include "graph/formats.hpp"
#include "planner/solvers.hpp"
#include "planning.hpp"
#include "report/table.hpp"

namespace remate::cli {
namespace {

Plan make_plan(const Arguments& arguments) {
  const auto start = std::chrono::steady_clock::now();
  PlanOptions options = read_plan_options(arguments);
  check_options(options);
  const bool is_rule = find_solver(options.solver).method == Solver::Method::rule;
  const Budget budget = is_rule && !arguments.has("budget") ? Budget{.kind = Budget::Kind::none}
                                                            : read_budget(arguments, "plan");
  const Graph graph = load_graph(arguments.operands[0]);
  if (options.time_limit) {  // it covers reading the graph too
    const std::chrono::duration<double> spent = std::chrono::steady_clock::now() - start;
    options.time_limit = std::max(*options.time_limit - spent.count(), 1e-9);
  }
  return plan(graph, budget, options);
}

void run_plan(const Arguments& arguments) {
  const std::optional<std::string> output = arguments.text("output");
  if (output != "-") check_outputs(arguments, {"output"});
  const Plan result = make_plan(arguments);
  if (output && *output != "-") save_plan(result, *output);
  if (arguments.has("json") || output == "-") return fmt::print("{}", to_json(result));
  fmt::print("{}\n", plan_table(result));
  if (result.overhead > 0) {
    fmt::print("The slowdown is {:.2f}%, and no plan within this budget has less than {:.2f}%.\n",
               100 * result.overhead, 100 * result.overhead_bound);
  }
  if (result.gap == 0.0) {
    fmt::print("No staged plan is cheaper: the gap is 0.\n");
  } else if (result.gap) {
    fmt::print("The gap is {:.3g}%: a staged plan may cost that much less.\n", 100 * *result.gap);
  }
}

}  // namespace

Command plan_command() {
  return {
      .name = "plan",
      .summary = "Choose what to free and recompute, so that a step fits a memory budget",
      .operands = {"GRAPH"},
      .options = with_planning_options(
          {budget_option(), {"output", "PLAN", "save the plan to this file", 'o'}, json_option()}),
      .example = "remate plan graph.json --budget 50% --output plan.json",
      .run = run_plan};
}

}  // namespace remate::cli
