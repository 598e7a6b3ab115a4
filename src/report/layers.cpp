#include "report/layers.hpp"

#include <fmt/format.h>

#include <algorithm>
#include <unordered_map>

#include "draw/escape.hpp"
#include "graph/structure.hpp"
#include "graph/text.hpp"
#include "report/occupancy.hpp"
#include "report/table.hpp"

namespace remate {

std::vector<LayerFigures> layer_figures(const Graph& graph, const Plan& plan) {
  std::vector<LayerFigures> layers;
  std::unordered_map<std::string_view, std::size_t> places;
  const auto figures_of = [&](std::string_view name) -> LayerFigures& {
    const auto [place, is_new] = places.try_emplace(name, layers.size());
    return is_new ? layers.emplace_back(LayerFigures{name}) : layers[place->second];
  };
  for (const Op& op : graph.ops) {
    LayerFigures& layer = figures_of(layer_of(op));
    ++layer.ops;
    layer.cost += op.cost;
    layer.output_bytes += output_bytes(graph, op);
  }
  const auto add_schedule = [&](const Plan& own, Bytes LayerFigures::*at_peak) {
    const std::vector<OpId>& steps = own.steps;
    const Occupancy occupancy = find_occupancy(graph, steps, own.offloading);
    const Step peak = occupancy.simulation.peak_step;
    for (const Holding& holding : occupancy.holdings) {
      if (!holding.covers(peak)) continue;
      figures_of(occupancy.uses[holding.tensor].layer).*at_peak += holding.bytes;
    }
    for (Step step = 0; step < std::ssize(steps); ++step) {
      const Op& op = graph.ops[steps[step]];
      LayerFigures& layer = figures_of(layer_of(op));
      if (step == peak) layer.*at_peak += op.workspace;
      if (!occupancy.is_repeat[step]) continue;
      ++layer.extra_runs;
      layer.extra_cost += op.cost;
    }
  };
  add_schedule({.steps = plain_steps(graph)}, &LayerFigures::at_plain_peak);
  add_schedule(plan, &LayerFigures::at_planned_peak);
  return layers;
}

std::string layers_table(std::span<const LayerFigures> layers) {
  constexpr std::size_t shown = 10;
  constexpr std::string_view row = "\n  {:>10}  {:>12}  {:>6}  {:>10}  {}";
  double cost = 0;
  for (const LayerFigures& layer : layers) cost += layer.cost;
  std::vector<LayerFigures> largest(layers.begin(), layers.end());
  std::ranges::stable_sort(largest, std::greater(), &LayerFigures::at_plain_peak);
  largest.resize(std::min(shown, largest.size()));
  std::string table = "Largest layers";
  table += fmt::format(row, "plain peak", "planned peak", "time", "extra time", "layer");
  for (const LayerFigures& layer : largest) {
    table += fmt::format(row, format_bytes(layer.at_plain_peak),
                         format_bytes(layer.at_planned_peak), format_share(layer.cost, cost),
                         format_share(layer.extra_cost, cost), layer_label(layer.name));
  }
  return table;
}

std::string layers_json(std::span<const LayerFigures> layers) {
  std::string rows;
  for (const LayerFigures& layer : layers) {
    rows += fmt::format(
        R"({}{{"layer":{},"ops":{},"cost":{},"extra_runs":{},"extra_cost":{},"output_bytes":{},)"
        R"("plain_peak_bytes":{},"planned_peak_bytes":{}}})",
        rows.empty() ? "" : ",\n ", json_string(layer.name), layer.ops, layer.cost,
        layer.extra_runs, layer.extra_cost, layer.output_bytes, layer.at_plain_peak,
        layer.at_planned_peak);
  }
  return "[" + rows + "]";
}

std::string layers_csv(std::span<const LayerFigures> layers) {
  std::string text =
      "layer,ops,cost,extra_runs,extra_cost,output_bytes,plain_peak_bytes,planned_peak_bytes";
  for (const LayerFigures& layer : layers) {
    text += fmt::format("\n{},{},{},{},{},{},{},{}", csv_field(layer.name), layer.ops, layer.cost,
                        layer.extra_runs, layer.extra_cost, layer.output_bytes, layer.at_plain_peak,
                        layer.at_planned_peak);
  }
  return text;
}

}  // namespace remate
