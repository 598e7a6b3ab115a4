// Facts that follow from a valid graph's edges.
#pragma once

#include <vector>

#include "remate/graph.hpp"

namespace remate {

inline constexpr OpId no_op = -1;

// For each tensor, the op that produces it, or no_op if it is resident.
std::vector<OpId> producers(const Graph& graph);

// For each tensor, the ops that read it, in order and each once.
std::vector<std::vector<OpId>> readers(const Graph& graph);

Bytes resident_bytes(const Graph& graph);

// Every op once, in the graph's order.
std::vector<OpId> plain_steps(const Graph& graph);

}  // namespace remate
