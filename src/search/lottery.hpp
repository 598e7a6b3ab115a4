// Draws tensors for the moves to try.
#pragma once

#include <vector>

#include "schedule/problem.hpp"
#include "search/random.hpp"

namespace remate {

// A tensor's chance grows with the square root of its size: large tensors matter most, but small
// ones fill gaps.
class Lottery {
 public:
  explicit Lottery(const Problem& problem);

  // An empty lottery allows no draw.
  bool empty() const { return tickets_.empty(); }

  TensorId draw(Random& random) const { return random.pick(tickets_); }

  // A tensor that the plain step makes at about the same time as the op's outputs.
  TensorId draw_near(OpId op, Random& random) const;

 private:
  std::vector<TensorId> tickets_;  // in the order of their producers
  std::vector<int> first_ticket_;  // of each op
};

}  // namespace remate
