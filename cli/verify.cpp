// remate verify
#include <fmt/format.h>

#include "command.hpp"
#include "remate/plan.hpp"
#include "report/summary.hpp"
#include "report/table.hpp"

namespace remate::cli {
namespace {

void run(const Arguments& arguments) {
  if (arguments.operands[0] == "-" && arguments.operands[1] == "-") {
    throw InputError("the graph and the plan cannot both come from standard input");
  }
  const Graph graph = load_graph(arguments.operands[0]);
  const Plan checked = verify(graph, load_plan(arguments.operands[1]));
  if (arguments.has("json")) return fmt::print("{}\n", verified_json(checked));
  fmt::print("{}\nThe plan is valid.\n", plan_table(checked));
}

}  // namespace

Command verify_command() {
  return {.name = "verify",
          .summary = "Replay a plan on its graph, and check its order, its peak and its budget",
          .operands = {"GRAPH", "PLAN"},
          .options = {json_option()},
          .example = "remate verify graph.json plan.json",
          .run = run};
}

}  // namespace remate::cli
