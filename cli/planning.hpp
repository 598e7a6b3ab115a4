// What the commands that plan have in common.
#pragma once

#include <vector>

#include "command.hpp"
#include "remate/plan.hpp"

namespace remate::cli {

// The command's own options, then --solver, --time-limit, --threads and --seed.
std::vector<Option> with_planning_options(std::vector<Option> options);

// If standard error is a terminal, the options show progress there, and clear it when destroyed.
PlanOptions read_plan_options(const Arguments& arguments);

}  // namespace remate::cli
