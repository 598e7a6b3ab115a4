// The default planner: seeds, then several annealing walks that share their best.
#pragma once

#include <cstdint>
#include <vector>

#include "bound/bound.hpp"
#include "schedule/problem.hpp"
#include "schedule/workers.hpp"
#include "search/goal.hpp"

namespace remate {

// The cheapest schedule found within the budget, or one over it if there is none. It is never worse
// than a seed that fits; seeds must be valid. The thread count does not change the result.
Candidate search(const Problem& problem, Bytes budget, const Bound& bound,
                 const std::vector<Steps>& seeds, std::uint64_t random_seed, Workers& workers);

// Finds a schedule with a low peak. The result depends only on the graph's structure, as long as
// the workers ignore the time limit. Its overhead is in the costs of with_structural_costs.
Candidate search_smallest(const Problem& problem, Workers& workers);

}  // namespace remate
