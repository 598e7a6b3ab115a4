#include "planner/solvers.hpp"

#include <fmt/format.h>
#include <fmt/ranges.h>

#include <array>

#include "graph/text.hpp"
#include "search/search.hpp"

namespace remate {
namespace {

std::optional<Steps> solve_by_search(const Request& request) {
  Candidate found = search(request.problem, request.budget, request.bound, request.seeds,
                           request.options.seed, request.workers);
  if (found.peak_bytes > request.budget) return std::nullopt;
  return std::move(found.steps);
}

constexpr std::array table{Solver{"auto", solve_by_search}};

}  // namespace

std::span<const Solver> solvers() {
  return table;
}

const Solver& find_solver(std::string_view name) {
  std::vector<std::string_view> names;
  for (const Solver& solver : solvers()) {
    if (solver.name == name) return solver;
    names.push_back(solver.name);
  }
  throw InputError(
      fmt::format("unknown solver {}: choose from {}", quote(name), fmt::join(names, ", ")));
}

}  // namespace remate
