// What the commands that plan have in common.
#pragma once

#include <vector>

#include "command.hpp"
#include "remate/plan.hpp"

namespace remate::cli {

// The command's own options, then --time-limit, --threads, --seed, --prove and --keep.
std::vector<Option> with_shared_options(std::vector<Option> options);

// The command's own options, then --solver, the shared ones and those of single solvers.
std::vector<Option> with_planning_options(std::vector<Option> options);

Option budget_option();

// Throws InputError if --budget is missing.
Budget read_budget(const Arguments& arguments, std::string_view command);

// Unchecked. If standard error is a terminal, the options show progress there, and clear it when
// destroyed.
PlanOptions read_plan_options(const Arguments& arguments);

}  // namespace remate::cli
