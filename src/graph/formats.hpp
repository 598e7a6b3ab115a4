// Graphs and plans as the text of their files.
#pragma once

#include <string>
#include <string_view>

#include "remate/graph.hpp"
#include "remate/plan.hpp"

namespace remate {

Graph parse_graph(std::string_view text);  // validated
std::string to_json(const Graph& graph);

Plan parse_plan(std::string_view text);
std::string to_json(const Plan& plan);

std::string_view to_string(Phase phase);
std::string_view to_string(Move::Kind kind);  // empty if unspecified
std::string_view to_string(CostUnit unit);

}  // namespace remate
