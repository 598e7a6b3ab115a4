// remate inspect
#include <fmt/format.h>

#include "command.hpp"
#include "report/summary.hpp"

namespace remate::cli {
namespace {

void run(const Arguments& arguments) {
  const Graph graph = load_graph(arguments.operands[0]);
  fmt::print("{}\n", arguments.has("json") ? graph_json(graph) : graph_table(graph));
}

}  // namespace

Command inspect_command() {
  return {.name = "inspect",
          .summary = "Show a graph's size, its plain peak and what fills it",
          .operands = {"GRAPH"},
          .options = {json_option()},
          .example = "remate inspect graph.json",
          .run = run};
}

}  // namespace remate::cli
