// Simulated annealing over schedules.
#pragma once

#include <cstdint>
#include <optional>

#include "schedule/problem.hpp"
#include "schedule/workers.hpp"

namespace remate {

// A valid schedule and its figures.
struct Candidate {
  Steps steps;
  Bytes peak_bytes = 0;
  double overhead = 0;
};

Candidate measure(const Problem& problem, Steps steps);

// What a search is after: the cheapest schedule within a budget or, without one, a low peak.
struct Goal {
  std::optional<Bytes> budget;
  double overhead_bound = 0;
  Bytes peak_bound = 0;

  // A front end makes a node of every step, so plans may not grow without end.
  int step_limit(const Problem& problem) const { return (budget ? 8 : 4) * problem.op_count(); }

  // Lower is better.
  double rank(Bytes peak_bytes, double overhead) const;
  double rank(const Candidate& candidate) const {
    return rank(candidate.peak_bytes, candidate.overhead);
  }

  // Nothing could be better by enough to matter.
  bool is_met(const Candidate& candidate) const;
};

// A stretch of one walk. Heat falls from `first_heat` to `last_heat`.
struct Annealing {
  std::uint64_t seed = 0;
  std::int64_t work = 0;
  double price = 0;  // what a byte is thought to be worth, as a share of the plain cost
  double first_temperature = 0;
  double last_temperature = 0;
  double progress_share = 0;
  double time_share = 1;  // it ends when this much of the time limit is used
};

// The best schedule that the walk passes, which may be the start.
Candidate anneal(const Problem& problem, const Candidate& start, const Goal& goal,
                 const Annealing& annealing, Workers& workers);

}  // namespace remate
