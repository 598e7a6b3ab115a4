// remate inspect
#include <fmt/format.h>

#include "batch/search.hpp"
#include "files.hpp"
#include "graph/file_io.hpp"
#include "graph/formats.hpp"
#include "planner/planner.hpp"
#include "planning.hpp"
#include "report/dot.hpp"
#include "report/summary.hpp"
#include "trace/totals.hpp"

namespace remate::cli {
namespace {

constexpr int most_shown = 1'000'000;

Findings search_graph(const Graph& graph, const Arguments& arguments) {
  Findings findings{.shown = arguments.count("top", 1, most_shown).value_or(5)};
  const PlanOptions options = read_plan_options(arguments);
  Planner planner(graph, options);
  if (const auto batch = arguments.count("batch", 1, max_batch)) {
    findings.budget_bytes = planner.resolve(read_budget(arguments, "inspect"));
    findings.largest_batch = estimate_largest_batch(graph, static_cast<BatchSize>(*batch),
                                                    planner.smallest(), findings.budget_bytes);
  }
  if (!arguments.has("quick")) findings.smallest = planner.smallest();
  return findings;
}

std::string describe_graph(const Graph& graph, const Arguments& arguments) {
  const Findings findings = search_graph(graph, arguments);
  if (const auto path = arguments.text("dot")) write_text(*path, to_dot(graph));
  return arguments.has("json") ? graph_json(graph, findings) : graph_table(graph, findings);
}

void run_inspect(const Arguments& arguments) {
  if (arguments.has("batch") != arguments.has("budget")) {
    throw InputError("give --batch, the graph's own batch size, and --budget together");
  }
  check_outputs(arguments, {"dot"});
  const std::string& path = arguments.operands[0];
  const std::string text = read_text(path);
  const bool is_xplane = path.ends_with(".pb");
  if (!is_xplane && !is_chrome_trace(text)) {
    const Graph graph = naming_file(path, [&] { return parse_graph(text); });
    return fmt::print("{}\n", describe_graph(graph, arguments));
  }
  for (const char* option : {"batch", "dot"}) {
    if (!arguments.has(option)) continue;
    throw InputError(fmt::format("--{} needs a graph, not a trace", option));
  }
  const std::size_t shown = arguments.count("top", 1, most_shown).value_or(10);
  const TraceTotals totals = naming_file(path, [&] {
    return total_trace(is_xplane ? read_xplane(text) : read_chrome_trace(text), shown);
  });
  fmt::print("{}\n", arguments.has("json") ? totals_json(totals) : totals_table(totals));
}

}  // namespace

Command inspect_command() {
  return {
      .name = "inspect",
      .summary = "Show what fills a graph's peak, or the top ops in a profiler's trace",
      .operands = {"GRAPH|TRACE"},
      .options = {{"top", "N", "list this many tensors (default: 5) or ops (default: 10)"},
                  {"quick", "", "skip the search for the smallest budget"},
                  {"batch", "N", "the graph's batch size: estimate the largest within --budget"},
                  budget_option(),
                  {"dot", "FILE", "write the graph for Graphviz"},
                  json_option()},
      .example = "remate inspect graph.json --batch 32 --budget 16GB",
      .run = run_inspect};
}

}  // namespace remate::cli
