// remate compare
#include "planner/compare.hpp"

#include <fmt/format.h>

#include "planning.hpp"
#include "report/comparison.hpp"

namespace remate::cli {
namespace {

constexpr double default_seconds = 20;

Comparison make_comparison(const Arguments& arguments) {
  const Budget budget = read_budget(arguments, "compare");
  PlanOptions options = read_plan_options(arguments);
  options.time_limit = options.time_limit.value_or(default_seconds);
  std::vector<std::string> names;
  if (arguments.has("solver")) names = arguments.values.at("solver");
  return compare(load_graph(arguments.operands[0]), budget, names, options);
}

void run_compare(const Arguments& arguments) {
  const Comparison comparison = make_comparison(arguments);
  fmt::print("{}\n",
             arguments.has("json") ? comparison_json(comparison) : comparison_table(comparison));
}

}  // namespace

Command compare_command() {
  return {
      .name = "compare",
      .summary = "Show every solver's peak, overhead and time at one budget",
      .operands = {"GRAPH"},
      .options = with_shared_options({budget_option(),
                                      {"solver", "NAME", "only this solver; give it once for each"},
                                      json_option()}),
      .example = "remate compare graph.json --budget 50% --time-limit 5",
      .run = run_compare};
}

}  // namespace remate::cli
