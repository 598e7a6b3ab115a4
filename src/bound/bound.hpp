// What is proven about every plan within a budget.
#pragma once

#include <vector>

#include "bound/cut.hpp"
#include "schedule/problem.hpp"
#include "schedule/workers.hpp"

namespace remate {

struct Bound {
  Bytes peak_bytes = 0;  // no plan has a lower peak: if this is over the budget, none fits
  double overhead = 0;
  std::vector<PivotBound> pivots;  // the highest overhead first
};

Bound prove_bound(const Problem& problem, Bytes budget, Workers& workers);

}  // namespace remate
