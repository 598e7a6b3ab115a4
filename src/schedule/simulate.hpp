// The exact memory model. It shares no code with any planner, and judges them all.
//
//   step      0    1    2    3    4
//   runs      f    g    h    f    k      f makes a, which g and k read
//   a         #----#         #----#      two copies, each alive until its last read
#pragma once

#include <cstdint>
#include <span>
#include <vector>

#include "remate/graph.hpp"

namespace remate {

using Step = std::int64_t;  // a position in a plan

// One production of a tensor.
struct Copy {
  TensorId tensor = 0;
  Step first = 0;
  Step last = 0;  // its last read, or the number of steps if it outlives the plan
};

struct Simulation {
  Bytes resident_bytes = 0;
  Bytes peak_bytes = 0;
  Step peak_step = 0;  // the first step at the peak
  double cost = 0;
  std::vector<Bytes> memory;  // at each step, resident tensors included
  std::vector<Copy> copies;   // in order of production
};

// The graph must be valid. Throws InvalidPlan if the steps break one of its rules.
Simulation simulate(const Graph& graph, std::span<const OpId> steps);

}  // namespace remate
