// The short tables that say what a plan does.
#pragma once

#include <string>
#include <utility>
#include <vector>

#include "remate/plan.hpp"

namespace remate {

using TableRow = std::pair<std::string, std::string>;

// The title, then one aligned line for each label and value. No final newline.
std::string format_table(const std::string& title, const std::vector<TableRow>& rows);

// `baseline` names what the expected slowdown is relative to.
std::string plan_table(const Plan& plan, const std::string& baseline = "the plain step");

}  // namespace remate
