// Chooses which tensors leave the device during a schedule, and when.
//
//   step      0    1    2    3    4    5
//   w is read #                        #     a gap, in which w is of no use
//   moves          store free     load
//   memory    #----#              #----#     a tensor in flight counts
//
// The gaps that are longest for their transfers are taken until the schedule fits with a window to
// spare. That window is then spent on freeing late and loading early, so that no op has to wait.
#pragma once

#include <span>
#include <unordered_map>

#include "schedule/simulate.hpp"

namespace remate {

// What the code that follows the moves is able to do.
struct MoveRules {
  std::vector<Step> boundaries;  // moves come only before these steps; ascending from 0, or empty
  std::unordered_map<TensorId, Step> earliest;  // for a tensor's store
};

// The fastest moves found within the budget. If none fit, those with the lowest peak.
Offloading place_moves(const Graph& graph, std::span<const OpId> steps, Bytes budget,
                       const MoveRules& rules = {});

// The steps with such moves and their figures. It states no budget, since it may be over it.
Plan plan_with_moves(const Graph& graph, std::vector<OpId> steps, Bytes budget,
                     const MoveRules& rules = {});

}  // namespace remate
