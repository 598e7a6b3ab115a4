// The short tables that say what a plan does.
#pragma once

#include <string>
#include <string_view>
#include <utility>
#include <vector>

#include "remate/plan.hpp"

namespace remate {

using TableRow = std::pair<std::string, std::string>;

// The title, then one aligned line for each label and value. No final newline.
std::string format_table(const std::string& title, const std::vector<TableRow>& rows);

// "1.25 s", "310 us".
std::string format_seconds(double seconds);

// "12.5%", or "0.0%" if the whole is zero.
std::string format_share(double part, double whole);

// A layer's or an op's name as a table's last column shows it.
std::string layer_label(std::string_view name);

// `baseline` names what the expected slowdown is relative to.
std::vector<TableRow> plan_rows(const Plan& plan, const std::string& baseline);
std::string plan_table(const Plan& plan, const std::string& baseline = "the plain step");

}  // namespace remate
