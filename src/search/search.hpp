// The default planner.
#pragma once

#include <cstdint>
#include <vector>

#include "schedule/problem.hpp"
#include "search/anneal.hpp"
#include "search/workers.hpp"

namespace remate {

// The best schedule found for a goal. It is never worse than a seed, and may miss the budget.
Candidate search(const Problem& problem, const Goal& goal, const std::vector<Steps>& seeds,
                 std::uint64_t random_seed, Workers& workers);

}  // namespace remate
