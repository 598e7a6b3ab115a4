// remate export
#include "milp/milp.hpp"
#include "planner/planner.hpp"
#include "planning.hpp"

namespace remate::cli {
namespace {

void run_export(const Arguments& arguments) {
  const Budget budget = read_budget(arguments, "export");
  const Graph graph = load_graph(arguments.operands[0]);
  export_program(graph, Planner(graph, {}).resolve(budget), arguments.operands[1]);
}

}  // namespace

Command export_command() {
  return {.name = "export",
          .summary = "Write Checkmate's integer program as an .mps or .lp file, for another solver",
          .operands = {"GRAPH", "FILE"},
          .options = {budget_option()},
          .example = "remate export graph.json program.mps --budget 80%",
          .run = run_export};
}

}  // namespace remate::cli
