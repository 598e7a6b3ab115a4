// A verified plan's time and memory by layer. No text ends in a newline.
#pragma once

#include <span>
#include <string>
#include <string_view>
#include <vector>

#include "remate/plan.hpp"

namespace remate {

struct LayerFigures {
  std::string_view name;  // points into the graph; empty for ops without a layer
  std::size_t ops = 0;
  double cost = 0;  // in the plain step
  std::size_t extra_runs = 0;
  double extra_cost = 0;
  Bytes output_bytes = 0;
  Bytes at_plain_peak = 0;
  Bytes at_planned_peak = 0;
};

// In order of first appearance. The bytes at a peak add up to that peak.
std::vector<LayerFigures> layer_figures(const Graph& graph, const Plan& plan);

std::string layers_table(std::span<const LayerFigures> layers);  // the largest at the plain peak
std::string layers_json(std::span<const LayerFigures> layers);
std::string layers_csv(std::span<const LayerFigures> layers);

}  // namespace remate
