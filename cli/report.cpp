// remate report
#include "remate/report.hpp"

#include <fmt/format.h>

#include "files.hpp"
#include "graph/file_io.hpp"
#include "planning.hpp"
#include "python.hpp"
#include "report/dot.hpp"
#include "report/layers.hpp"
#include "report/peak.hpp"
#include "report/table.hpp"

namespace remate::cli {
namespace {

void save_files(const Graph& graph, const Plan& plan, const Arguments& arguments) {
  ReportOptions options{.on_progress = read_plan_options(arguments).on_progress,
                        .rasterise = rasterise};
  options.time_limit = arguments.number("time-limit").value_or(options.time_limit);
  for (const auto& [option, plot] :
       {std::pair{"memory", Plot::memory}, std::pair{"schedule", Plot::schedule},
        std::pair{"curve", Plot::curve}}) {
    if (const auto path = arguments.text(option)) save_plot(graph, plan, plot, *path, options);
  }
  if (const auto path = arguments.text("trace")) save_trace(graph, plan, *path);
  if (const auto path = arguments.text("dot")) write_text(*path, to_dot(graph, plan.steps));
  if (const auto path = arguments.text("html")) save_report(graph, plan, *path, options);
}

void run_report(const Arguments& arguments) {
  if (arguments.has("json") && arguments.has("csv")) {
    throw InputError("give --json or --csv, not both");
  }
  check_outputs(arguments, {"html", "trace", "memory", "schedule", "curve", "dot"});
  const auto [graph, plan] = load_verified(arguments);
  save_files(graph, plan, arguments);
  const std::vector<LayerFigures> layers = layer_figures(graph, plan);
  if (arguments.has("json")) return fmt::print("{}\n", layers_json(layers));
  if (arguments.has("csv")) return fmt::print("{}\n", layers_csv(layers));
  fmt::print("{}\n{}\n{}\n", plan_table(plan), peak_table(find_peak(graph, plan), "Planned peak"),
             layers_table(layers));
}

}  // namespace

Command report_command() {
  return {.name = "report",
          .summary = "Show where a plan's memory and time go, as a page, a trace or pictures",
          .operands = {"GRAPH", "PLAN"},
          .options = {{"html", "FILE", "write the whole report as one page"},
                      {"trace", "FILE", "write a Chrome trace, which Perfetto opens"},
                      {"memory", "FILE", "plot memory over the step, as .svg or .png"},
                      {"schedule", "FILE", "plot the schedule, as .svg or .png"},
                      {"curve", "FILE", "plot memory against time, as .svg or .png"},
                      {"dot", "FILE", "write the graph for Graphviz, with repeats marked"},
                      {"time-limit", "SECONDS", "for the curve's other budgets (default: 8)"},
                      {"json", "", "print every layer's figures as JSON"},
                      {"csv", "", "print them as CSV"}},
          .example = "remate report graph.json plan.json --html plan.html",
          .run = run_report};
}

}  // namespace remate::cli
