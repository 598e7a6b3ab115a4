// Griewank and Walther's binomial checkpointing (2000), with the articulation points as its states.
#pragma once

#include <optional>

#include "baselines/rebuilder.hpp"

namespace remate {

// The graph's inputs count as one snapshot. It repeats the fewest steps if all steps are equal.
std::optional<Steps> revolve(const Problem& problem, const Forward& forward, int snapshots,
                             Limits limits);

}  // namespace remate
