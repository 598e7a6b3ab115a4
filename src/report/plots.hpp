// The three pictures of a verified plan. Their size does not grow with the graph.
#pragma once

#include <span>
#include <vector>

#include "draw/chart.hpp"
#include "remate/plan.hpp"
#include "report/occupancy.hpp"
#include "report/tradeoff.hpp"

namespace remate {

std::string titled(const Graph& graph, const std::string& subject);

// `measured` is empty, or has each step's measured bytes, and 0 where there is no reading.
Drawing memory_plot(const Graph& graph, const Plan& plan, const Occupancy& occupancy,
                    std::span<const Bytes> measured, const ChartSize& size);

// A stage ends with an op's first run, and starts with the repeats before it.
Drawing schedule_plot(const Graph& graph, const Plan& plan, const Occupancy& occupancy,
                      const ChartSize& size);

Drawing curve_plot(const Graph& graph, const Plan& plan, const Tradeoff& tradeoff,
                   const ChartSize& size);

// Every ink that the plots use.
std::vector<Ink> plot_inks();

}  // namespace remate
