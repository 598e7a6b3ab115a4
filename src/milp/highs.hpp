// The only code that sees HiGHS. The library is loaded on first use.
#pragma once

#include <filesystem>
#include <functional>
#include <span>
#include <string>

#include "milp/program.hpp"

namespace remate {

// Throws InputError if this build has no HiGHS, or cannot load it.
void require_highs();

struct Attempt {
  bool relaxed = false;       // as a linear program
  std::vector<double> start;  // a value for every column, or none
  std::function<void(std::span<const double> columns)> on_solution;  // each better than the last
  std::function<bool()> should_stop;                                 // heeded within milliseconds
};

struct Outcome {
  bool optimal = false;       // whether the last solution is proven optimal
  double bound = -unbounded;  // no solution costs less; infinite if there is none
};

Outcome solve(const IntegerProgram& program, const Attempt& attempt);

// The path ends in ".mps" or ".lp". Throws InputError.
void write_program(const IntegerProgram& program, std::span<const std::string> column_names,
                   const std::filesystem::path& path);

}  // namespace remate
