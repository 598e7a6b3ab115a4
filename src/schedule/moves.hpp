// The part of the memory model that follows a plan's stores and loads.
#pragma once

#include "schedule/simulate.hpp"

namespace remate {

// Takes the absent tensors out of the simulation's memory, and adds the waits to its cost.
// Throws InvalidPlan.
void simulate_moves(const Graph& graph, std::span<const OpId> steps, const Offloading& offloading,
                    Simulation& simulation);

}  // namespace remate
