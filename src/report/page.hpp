// A verified plan as HTML that loads nothing.
#pragma once

#include <span>
#include <string>

#include "remate/plan.hpp"
#include "report/tradeoff.hpp"

namespace remate {

// `measured` is as in memory_plot.
std::string report_page(const Graph& graph, const Plan& plan, const Tradeoff& tradeoff,
                        std::span<const Bytes> measured);

// The plan's table and its memory plot, with no script. `graph` may be null.
std::string notebook_html(const Graph* graph, const Plan& plan, std::span<const Bytes> measured);

}  // namespace remate
