// Chooses which tensors leave the device during a schedule, and when.
//
//   step      0    1    2    3    4    5
//   w is read #                        #     between the reads is a gap, in which no op needs w
//   moves          store free     load
//   memory    #----#              #----#     a tensor in flight counts
//
// Tensors are moved out during their gaps, starting with the gaps that save most for their transfer
// time, until the schedule fits with some bytes to spare. Those bytes, the *window*, are then spent
// on freeing late and loading early, so that no op has to wait.
#pragma once

#include <span>
#include <unordered_map>

#include "schedule/simulate.hpp"

namespace remate {

// Limits on where moves may go, set by the code that will carry them out.
struct MoveRules {
  std::vector<Step> boundaries;  // moves come only before these steps; ascending from 0, or empty
  std::unordered_map<TensorId, Step> earliest;  // the first step at which a tensor may be stored
};

// The fastest moves found within the budget. If none fit, those with the lowest peak.
Offloading place_moves(const Graph& graph, std::span<const OpId> steps, Bytes budget,
                       const MoveRules& rules = {});

// Returns a verified plan of the steps, with moves from `place_moves`. The plan names no budget,
// since it may be over `budget`.
Plan plan_with_moves(const Graph& graph, std::vector<OpId> steps, Bytes budget,
                     const MoveRules& rules = {});

}  // namespace remate
