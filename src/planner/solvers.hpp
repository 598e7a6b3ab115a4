// The solvers that PlanOptions::solver can name.
#pragma once

#include <optional>
#include <span>
#include <string_view>
#include <vector>

#include "bound/bound.hpp"
#include "remate/plan.hpp"
#include "schedule/problem.hpp"
#include "schedule/workers.hpp"

namespace remate {

// A budget under the plain peak that is not proven impossible.
struct Request {
  const Graph& graph;
  const Problem& problem;
  const PlanOptions& options;
  Bytes budget = 0;
  const Bound& bound;
  const std::vector<Steps>& seeds;  // valid schedules, which a solver may start from
  Workers& workers;
};

struct Solver {
  std::string_view name;
  std::optional<Steps> (*solve)(const Request&);  // a schedule within the budget
};

std::span<const Solver> solvers();

// Throws InputError, with the names that there are.
const Solver& find_solver(std::string_view name);

}  // namespace remate
