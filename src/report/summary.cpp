#include "report/summary.hpp"

#include <fmt/format.h>

#include <algorithm>
#include <nlohmann/json.hpp>

#include "graph/formats.hpp"
#include "graph/structure.hpp"
#include "graph/text.hpp"
#include "report/table.hpp"
#include "schedule/problem.hpp"
#include "schedule/simulate.hpp"

namespace remate {
namespace {

using Json = nlohmann::ordered_json;

constexpr std::size_t tensors_shown = 5;

struct Summary {
  Simulation plain;
  const Op* peak_op = nullptr;  // none in a graph without ops
  std::vector<TensorId> largest_at_peak;
  Bytes least_bytes = 0;
  std::ptrdiff_t run_once_count = 0;
};

Summary summarize(const Graph& graph) {
  Summary summary{.plain = simulate(graph, plain_steps(graph)),
                  .least_bytes = largest_op_memory(make_problem(graph)),
                  .run_once_count = std::ranges::count_if(graph.ops, &Op::runs_once)};
  if (!graph.ops.empty()) summary.peak_op = &graph.ops[summary.plain.peak_step];
  summary.largest_at_peak = alive_at(graph, summary.plain, summary.plain.peak_step);
  summary.largest_at_peak.resize(std::min(summary.largest_at_peak.size(), tensors_shown));
  return summary;
}

}  // namespace

std::string graph_table(const Graph& graph) {
  const Summary summary = summarize(graph);
  const Simulation& plain = summary.plain;
  std::string peak = fmt::format("{} ({} bytes)", format_bytes(plain.peak_bytes), plain.peak_bytes);
  if (summary.peak_op != nullptr) peak += " at op " + quote(summary.peak_op->name);
  std::string text = format_table(
      graph.name.empty() ? "Graph" : "Graph " + quote(graph.name),
      {{"ops", fmt::format("{}, of which {} run once", graph.ops.size(), summary.run_once_count)},
       {"tensors", fmt::to_string(graph.tensors.size())},
       {"plain cost", fmt::format("{:.4g} ({})", plain.cost, to_string(graph.cost_unit))},
       {"resident", format_bytes(plain.resident_bytes)},
       {"no plan is under", format_bytes(summary.least_bytes)},
       {"plain peak", peak},
       {"fingerprint", fingerprint(graph)}});
  std::vector<TableRow> rows;
  for (const TensorId id : summary.largest_at_peak) {
    rows.emplace_back(format_bytes(graph.tensors[id].bytes), quote(graph.tensors[id].name));
  }
  return rows.empty() ? text : text + "\n" + format_table("Largest at the plain peak", rows);
}

std::string graph_json(const Graph& graph) {
  const Summary summary = summarize(graph);
  Json largest = Json::array();
  for (const TensorId id : summary.largest_at_peak) {
    largest.push_back({{"name", graph.tensors[id].name}, {"bytes", graph.tensors[id].bytes}});
  }
  const Json document{
      {"name", graph.name},
      {"ops", graph.ops.size()},
      {"run_once_ops", summary.run_once_count},
      {"tensors", graph.tensors.size()},
      {"plain_cost", summary.plain.cost},
      {"cost_unit", to_string(graph.cost_unit)},
      {"resident_bytes", summary.plain.resident_bytes},
      {"peak_bound_bytes", summary.least_bytes},
      {"plain_peak_bytes", summary.plain.peak_bytes},
      {"peak_op", summary.peak_op != nullptr ? Json(summary.peak_op->name) : Json()},
      {"largest_at_peak", largest},
      {"graph_fingerprint", fingerprint(graph)}};
  return document.dump(-1, ' ', false, Json::error_handler_t::replace);
}

std::string verified_json(const Plan& plan) {
  return Json{{"valid", true},
              {"budget_bytes", plan.budget_bytes},
              {"peak_bytes", plan.peak_bytes},
              {"cost", plan.cost},
              {"overhead", plan.overhead},
              {"resident_bytes", plan.resident_bytes},
              {"plain_peak_bytes", plan.plain_peak_bytes},
              {"graph_fingerprint", plan.graph_fingerprint}}
      .dump();
}

}  // namespace remate
