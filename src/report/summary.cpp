#include "report/summary.hpp"

#include <fmt/format.h>

#include <algorithm>
#include <nlohmann/json.hpp>

#include "graph/formats.hpp"
#include "graph/structure.hpp"
#include "graph/text.hpp"
#include "planner/offloading.hpp"
#include "report/peak.hpp"
#include "report/table.hpp"
#include "schedule/simulate.hpp"

namespace remate {
namespace {

using Json = nlohmann::ordered_json;

struct Summary {
  Simulation plain;
  Peak peak;
  Bytes least_bytes = 0;
  std::ptrdiff_t run_once_count = 0;
};

Summary summarize(const Graph& graph, std::size_t shown) {
  return {.plain = simulate(graph, plain_steps(graph)),
          .peak = find_peak(graph, plain_steps(graph), shown),
          .least_bytes = least_peak(graph),
          .run_once_count = std::ranges::count_if(graph.ops, &Op::runs_once)};
}

Json largest_json(const Peak& peak) {
  Json largest = Json::array();
  for (const auto& [name, layer, role, bytes] : peak.largest) {
    largest.push_back({{"name", name},
                       {"bytes", bytes},
                       {"layer", layer},
                       {"role", role_names.at(static_cast<std::size_t>(role))}});
  }
  return largest;
}

}  // namespace

std::string graph_table(const Graph& graph, const Findings& findings) {
  const Summary summary = summarize(graph, findings.shown);
  const Simulation& plain = summary.plain;
  const auto exactly = [](Bytes bytes) {
    return fmt::format("{} ({} bytes)", format_bytes(bytes), bytes);
  };
  std::string peak = exactly(plain.peak_bytes);
  if (summary.peak.op != nullptr) peak += " at op " + quote(summary.peak.op->name);
  std::vector<TableRow> rows{
      {"ops", fmt::format("{}, of which {} run once", graph.ops.size(), summary.run_once_count)},
      {"tensors", fmt::to_string(graph.tensors.size())},
      {"plain cost", fmt::format("{:.4g} ({})", plain.cost, to_string(graph.cost_unit))},
      {"resident", format_bytes(plain.resident_bytes)},
      {"no plan is under", format_bytes(summary.least_bytes)},
      {"plain peak", peak}};
  std::string peaks = peak_table(summary.peak, "Plain peak");
  if (const std::optional<Plan>& smallest = findings.smallest) {
    rows.emplace_back("smallest budget found",
                      fmt::format("{}, {} of the plain peak", exactly(smallest->peak_bytes),
                                  format_share(smallest->peak_bytes, plain.peak_bytes)));
    peaks += "\n" + peak_table(find_peak(graph, *smallest, findings.shown), "Smallest peak found");
  }
  if (const std::optional<BatchLimit>& limit = findings.largest_batch) {
    rows.emplace_back("largest batch",
                      fmt::format("about {} in {}, and {} without a plan", limit->batch,
                                  format_bytes(findings.budget_bytes), limit->plain_batch));
  }
  rows.emplace_back("fingerprint", fingerprint(graph));
  return format_table(graph.name.empty() ? "Graph" : "Graph " + quote(graph.name), rows) + "\n" +
         peaks;
}

std::string graph_json(const Graph& graph, const Findings& findings) {
  const Summary summary = summarize(graph, findings.shown);
  Json document{{"name", graph.name},
                {"ops", graph.ops.size()},
                {"run_once_ops", summary.run_once_count},
                {"tensors", graph.tensors.size()},
                {"plain_cost", summary.plain.cost},
                {"cost_unit", to_string(graph.cost_unit)},
                {"resident_bytes", summary.plain.resident_bytes},
                {"peak_bound_bytes", summary.least_bytes},
                {"plain_peak_bytes", summary.plain.peak_bytes},
                {"peak_op", summary.peak.op != nullptr ? Json(summary.peak.op->name) : Json()},
                {"largest_at_peak", largest_json(summary.peak)},
                {"graph_fingerprint", fingerprint(graph)}};
  if (const std::optional<Plan>& smallest = findings.smallest) {
    document["smallest_budget_bytes"] = smallest->peak_bytes;
    document["largest_at_smallest_peak"] =
        largest_json(find_peak(graph, *smallest, findings.shown));
  }
  if (const std::optional<BatchLimit>& limit = findings.largest_batch) {
    document["largest_batch"] = limit->batch;
    document["largest_plain_batch"] = limit->plain_batch;
  }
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
