// Writes a schedule in the plain order, in which forward tensors are dropped and made again.
#pragma once

#include <cstddef>
#include <optional>
#include <span>
#include <vector>

#include "baselines/forward.hpp"

namespace remate {

// A schedule that exceeds either limit is given up.
struct Limits {
  std::size_t steps = 0;
  double overhead = 0;
};

// A tensor whose producer may not run again is never missing: its last copy is held instead. So
// every schedule obeys the graph's rules, whatever is kept.
class Rebuilder {
 public:
  // Writes the forward pass. It holds the kept tensors, and also those between them and the loss,
  // which would otherwise be made again at once.
  Rebuilder(const Problem& problem, const Forward& forward, std::vector<bool> kept, Limits limits);

  bool is_missing(TensorId tensor) const;
  std::vector<TensorId> missing_inputs(OpId op) const;

  // Runs what it takes to make the tensors, and returns all that it made. None of it is held yet.
  std::vector<TensorId> rebuild(std::span<const TensorId> tensors);
  void hold(std::span<const TensorId> tensors);
  void drop(std::span<const TensorId> tensors);

  // Appends the op's first run. Returns false once the schedule is over its limits.
  bool run(OpId op);

  Steps finish() { return std::move(steps_); }

 private:
  std::vector<OpId> missing_ancestors(std::span<const TensorId> tensors);

  const Problem& problem_;
  Limits limits_;
  std::vector<bool> held_;
  std::vector<bool> may_repeat_;
  std::vector<bool> visited_;
  Steps steps_;
  double overhead_ = 0;
};

// The backward pass makes each tensor that was not kept again, once, when it is first missed.
std::optional<Steps> keep_tensors(const Problem& problem, const Forward& forward,
                                  std::vector<bool> kept, Limits limits);

// Each backward op that misses a tensor starts from the graph's inputs.
std::optional<Steps> keep_nothing(const Problem& problem, const Forward& forward, Limits limits);

}  // namespace remate
