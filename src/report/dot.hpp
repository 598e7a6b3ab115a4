// A graph for Graphviz.
#pragma once

#include <span>
#include <string>

#include "remate/graph.hpp"

namespace remate {

// Ops as boxes, coloured by phase. Those that `steps` repeats are marked.
std::string to_dot(const Graph& graph, std::span<const OpId> steps = {});

}  // namespace remate
