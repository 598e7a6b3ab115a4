// What a search is after, and how schedules compare.
#pragma once

#include <optional>

#include "schedule/problem.hpp"

namespace remate {

// A valid schedule and its figures.
struct Candidate {
  Steps steps;
  Bytes peak_bytes = 0;
  double overhead = 0;
};

Candidate measure(const Problem& problem, Steps steps);

// A front end makes a node of every step, so a walk never lengthens a schedule beyond this.
int step_limit(const Problem& problem);

// The cheapest schedule within a budget or, without one, a low peak.
struct Goal {
  std::optional<Bytes> budget;
  double overhead_bound = 0;
  Bytes peak_bound = 0;

  bool fits(Bytes peak_bytes) const { return !budget || peak_bytes <= *budget; }

  // Lower is better.
  double rank(Bytes peak_bytes, double overhead) const;
  double rank(const Candidate& candidate) const {
    return rank(candidate.peak_bytes, candidate.overhead);
  }

  // Whether the candidate is so near the bounds that searching on is not worthwhile.
  bool is_met(const Candidate& candidate) const;
};

}  // namespace remate
