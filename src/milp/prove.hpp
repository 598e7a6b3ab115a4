// The bound of bound/cut.hpp with whole tensors: a cut's price lets it hold a part of one.
#pragma once

#include "bound/bound.hpp"

namespace remate {

// An overhead that no plan within the budget is under, and at least the one in `bound`.
double tighten_bound(const Problem& problem, Bytes budget, const Bound& bound, Workers& workers);

}  // namespace remate
