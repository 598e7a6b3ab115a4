// The exact memory model. It shares no code with any planner, and judges them all.
//
//   step      0    1    2    3    4
//   runs      f    g    h    f    k      f makes a, which g and k read
//   a         #----#         #----#      two copies, each alive until its last read
#pragma once

#include <cstdint>
#include <span>
#include <vector>

#include "remate/plan.hpp"

namespace remate {

using Step = std::int64_t;  // a position in a plan

// One production of a tensor.
struct Copy {
  TensorId tensor = 0;
  Step first = 0;
  Step last = 0;  // its last read, or the number of steps if it outlives the plan
};

// The steps during which a moved tensor takes no memory.
struct Absence {
  TensorId tensor = 0;
  Step first = 0;
  Step end = 0;
};

// A store or a load, in units of cost from the start of the plan.
struct Transfer {
  Move::Kind kind = Move::Kind::store;
  TensorId tensor = 0;
  double start = 0;
  double end = 0;
};

struct Simulation {
  Bytes resident_bytes = 0;
  Bytes peak_bytes = 0;
  Step peak_step = 0;  // the first step at the peak
  double cost = 0;
  std::vector<Bytes> memory;  // at each step, resident tensors included
  std::vector<Copy> copies;   // in order of production

  // Only a plan with moves has these.
  std::vector<Absence> absences;
  std::vector<Transfer> transfers;
  std::vector<double> starts;  // of each step, after its waits
  Bytes stored_bytes = 0;
  Bytes loaded_bytes = 0;
};

// The graph must be valid. Throws InvalidPlan if the steps break one of its rules.
Simulation simulate(const Graph& graph, std::span<const OpId> steps,
                    const Offloading& offloading = {});

}  // namespace remate
