// What to say when no plan fits.
#pragma once

#include "remate/errors.hpp"
#include "remate/plan.hpp"

namespace remate {

// `smallest` is the verified plan with the lowest peak found. `proven` says that none can fit.
// `remedy` is what to use in place of a larger budget, and is empty if nothing else would help.
BudgetError refuse_budget(const Graph& graph, Bytes budget, const Plan& smallest, bool proven,
                          const std::optional<std::string>& remedy = {});

}  // namespace remate
