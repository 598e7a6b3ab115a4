// Solvers side by side. No text ends in a newline.
#pragma once

#include <string>

#include "planner/compare.hpp"

namespace remate {

std::string comparison_table(const Comparison& comparison);
std::string comparison_json(const Comparison& comparison);

}  // namespace remate
