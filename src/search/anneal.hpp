// Simulated annealing over schedules.
#pragma once

#include <cstdint>

#include "schedule/workers.hpp"
#include "search/goal.hpp"

namespace remate {

// The settings of one walk (see Walk). The price and temperatures are in shares of the plain cost.
struct Annealing {
  std::uint64_t seed = 0;
  std::int64_t work = 0;  // as Timeline counts it
  double price = 0;       // what a byte is thought to be worth
  double first_temperature = 0;
  double last_temperature = 0;
  double first_softness = 0;  // of the penalty, in bytes; it hardens as the walk goes on
  double progress_share = 0;
  double time_share = 1;  // once any plan fits, the walk ends at this share of the time limit
};

// Returns the best fitting schedule that the walk visits, `start` included, or else its last one.
Candidate anneal(const Problem& problem, const Candidate& start, const Goal& goal,
                 const Annealing& annealing, Workers& workers);

}  // namespace remate
