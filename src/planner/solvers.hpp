// The solvers that PlanOptions::solver can name.
#pragma once

#include <cstdint>
#include <optional>
#include <span>
#include <string_view>
#include <vector>

#include "bound/bound.hpp"
#include "remate/plan.hpp"
#include "schedule/problem.hpp"
#include "schedule/workers.hpp"

namespace remate {

struct Task {
  const Graph& graph;
  const Problem& problem;
  const PlanOptions& options;
  Workers& workers;
};

// A task whose budget is not proven impossible and, except for a rule, is under the plain peak.
struct Request : Task {
  Bytes budget = 0;
  const Bound& bound;
  const std::vector<Steps>& seeds;  // valid schedules, which a solver may start from
};

struct Solution {
  Steps steps;
  std::optional<double> gap;
};

struct Solver {
  enum class Method : std::uint8_t { search, program, rule };

  std::string_view name;
  Method method = Method::search;
  std::optional<Solution> (*solve)(const Request&) = nullptr;  // within the budget
  Steps (*smallest)(const Task&) = nullptr;                    // the lowest peak that it reaches
  Steps (*own_schedule)(const Task&) = nullptr;                // a rule's, without a budget
};

std::span<const Solver> solvers();

// Each of these throws InputError, with the choices that there are.
const Solver& find_solver(std::string_view name);
Candidates parse_candidates(std::string_view text);

// Throws InputError for a bad value, or for an option that the solver does not take.
void check_options(const PlanOptions& options);

}  // namespace remate
