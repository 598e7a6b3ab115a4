// Solving Checkmate's program: exactly, or by rounding its relaxation. All keep to the time limit.
#pragma once

#include <filesystem>
#include <optional>
#include <span>
#include <string_view>

#include "remate/plan.hpp"
#include "schedule/problem.hpp"
#include "schedule/workers.hpp"

namespace remate {

// Throws InputError for a graph that is far too large for the solver.
void check_program_size(const Graph& graph, std::string_view solver);

struct StagedPlan {
  Steps steps;
  double overhead = 0;
  double overhead_bound = 0;  // for staged plans only
};

// Solves the program exactly, from the cheapest of `starts` that fits once it is put into stages.
std::optional<StagedPlan> solve_stages(const Problem& problem, Bytes budget,
                                       std::span<const Steps> starts, Workers& workers);

// The cheapest rounding that fits.
std::optional<Steps> round_within(const Problem& problem, Bytes budget, const PlanOptions& options,
                                  Workers& workers);

// The rounding with the lowest peak at that budget, fitting or not, or else the plain step.
Steps round_lowest(const Problem& problem, Bytes budget, const PlanOptions& options,
                   Workers& workers);

// Writes the program as an MPS or LP file. Its objective is the overhead, in percent.
void export_program(const Graph& graph, Bytes budget, const std::filesystem::path& path);

}  // namespace remate
