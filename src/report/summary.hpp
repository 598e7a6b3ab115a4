// The main figures of a valid graph or a verified plan. No text ends in a newline.
#pragma once

#include <string>

#include "remate/plan.hpp"

namespace remate {

std::string graph_table(const Graph& graph);
std::string graph_json(const Graph& graph);

// Only what `verify` has checked.
std::string verified_json(const Plan& plan);

}  // namespace remate
