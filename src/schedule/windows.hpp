// Cuts a plan into windows, whose ops may run side by side without raising its peak.
//
// Each window waits for the one before it. Whatever the order inside, it holds no more than what
// was alive when it began and all that its ops allocate.
#pragma once

#include <span>
#include <vector>

#include "schedule/simulate.hpp"

namespace remate {

// The first step of each window. The front end keeps a write apart from the reads of its tensor.
std::vector<Step> window_starts(const Graph& graph, std::span<const OpId> steps);

}  // namespace remate
