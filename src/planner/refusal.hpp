// What to say when no plan fits.
#pragma once

#include "remate/errors.hpp"
#include "remate/plan.hpp"

namespace remate {

// `smallest` is the verified plan with the lowest peak found. `proven` says that none can fit.
BudgetError refuse_budget(const Graph& graph, Bytes budget, const Plan& smallest, bool proven);

}  // namespace remate
