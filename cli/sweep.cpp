// remate sweep
#include "planner/sweep.hpp"

#include <fmt/format.h>

#include "planning.hpp"
#include "report/curve.hpp"

namespace remate::cli {
namespace {

constexpr int default_points = 10;
constexpr int most_points = 1000;

std::vector<SweepPoint> make_curve(const Arguments& arguments) {
  const auto points = arguments.count("points", 2, most_points).value_or(default_points);
  std::vector<Budget> budgets;
  if (arguments.has("budget")) {
    for (const std::string& text : arguments.values.at("budget")) {
      budgets.push_back(parse_budget(text));
    }
  }
  const PlanOptions options = read_plan_options(arguments);
  const Graph graph = load_graph(arguments.operands[0]);
  return budgets.empty() ? sweep(graph, static_cast<int>(points), options)
                         : sweep(graph, budgets, options);
}

void run_sweep(const Arguments& arguments) {
  for (const auto& [one, other] : {std::pair{"json", "csv"}, std::pair{"budget", "points"}}) {
    if (arguments.has(one) && arguments.has(other)) {
      throw InputError(fmt::format("give --{} or --{}, not both", one, other));
    }
  }
  const std::vector<SweepPoint> curve = make_curve(arguments);
  fmt::print("{}\n", arguments.has("json")  ? curve_json(curve)
                     : arguments.has("csv") ? curve_csv(curve)
                                            : curve_table(curve));
}

}  // namespace

Command sweep_command() {
  return {.name = "sweep",
          .summary = "Plan for a range of budgets, and show what each costs",
          .operands = {"GRAPH"},
          .options = with_planning_options(
              {{"points", "N", "budgets spaced evenly from min to the plain peak (default: 10)"},
               {"budget", "B", "a budget to try instead; give it once for each", 'b'},
               json_option(),
               {"csv", "", "print CSV instead of a table"}}),
          .example = "remate sweep graph.json --points 20 --csv > curve.csv",
          .run = run_sweep};
}

}  // namespace remate::cli
