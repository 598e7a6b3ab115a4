// Finding the tensors that a user names.
#pragma once

#include <span>
#include <string>
#include <vector>

#include "remate/graph.hpp"

namespace remate {

// For each tensor, whether it or its producer has one of the names. Throws InputError, with the
// nearest names, for one that matches nothing.
std::vector<bool> tensors_named(const Graph& graph, std::span<const std::string> names);

}  // namespace remate
