// Tightens the bound of bound/cut.hpp by holding only whole tensors. A price allows fractions.
#pragma once

#include "bound/bound.hpp"

namespace remate {

// An overhead that no plan within the budget is under, and at least the one in `bound`.
double tighten_bound(const Problem& problem, Bytes budget, const Bound& bound, Workers& workers);

}  // namespace remate
