// The main figures of a valid graph or a verified plan. No text ends in a newline.
#pragma once

#include <optional>
#include <string>

#include "batch/search.hpp"
#include "remate/plan.hpp"

namespace remate {

// The facts about a graph that take a search to find.
struct Findings {
  std::size_t shown = 5;  // tensors at a peak
  std::optional<Plan> smallest;
  Bytes budget_bytes = 0;
  std::optional<BatchLimit> largest_batch;  // within that budget
};

std::string graph_table(const Graph& graph, const Findings& findings);
std::string graph_json(const Graph& graph, const Findings& findings);

// The JSON holds only the figures that `verify` has checked.
std::string verified_json(const Plan& plan);

}  // namespace remate
