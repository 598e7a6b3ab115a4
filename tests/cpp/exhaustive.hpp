// The true optimum of a tiny graph. It shares no code with the planners or the simulator.
#pragma once

#include <optional>

#include "remate/graph.hpp"

namespace remate {

// The least cost of any plan within the budget, or nothing if none fits. With `ordered_writes`, ops
// that overwrite the same tensor keep their order. The graph has at most 32 ops and 32 tensors.
std::optional<double> optimal_cost(const Graph& graph, Bytes budget, bool ordered_writes);

}  // namespace remate
