// A graph's forward pass, and the places where the classic rules may cut it.
#pragma once

#include <vector>

#include "schedule/problem.hpp"

namespace remate {

// Ops in the plain order. At a cut after an op, all that the forward pass still needs is kept.
using Cuts = std::vector<OpId>;

struct Forward {
  OpId end = 0;                 // the forward pass is the ops before this one
  OpId last_on_trunk = 0;       // the end of the trunk, its heaviest path; usually the loss
  std::vector<OpId> last_read;  // each tensor's last forward reader, or no_op
  Cuts articulation;            // after each op of the trunk that no other path bypasses
  Cuts linear;                  // after every op that passes something on
};

// Follows the ops' phases. Without them, the pass ends where most tensors await another read.
Forward find_forward(const Graph& graph, const Problem& problem);

// For each tensor, whether it crosses one of the cuts.
std::vector<bool> kept_at(const Problem& problem, const Forward& forward, const Cuts& cuts);

}  // namespace remate
