// Checkmate's schedules. Stage t repeats some earlier ops, in their order, and then runs op t for
// the first time.
#pragma once

#include <vector>

#include "schedule/problem.hpp"

namespace remate {

// For each stage, a flag for each op or for each tensor.
using Matrix = std::vector<std::vector<bool>>;

class Stages {
 public:
  explicit Stages(const Problem& problem);

  OpId count() const { return problem_.op_count(); }

  // These two leave out what the graph forbids, and what nothing could read.
  bool may_run(OpId stage, OpId op) const { return op <= stage && stage <= last_run_[op]; }
  bool may_hold(OpId stage, TensorId tensor) const;  // as the stage begins; count() is the end

  // Every matrix of repeats gives a valid schedule. Repeats that nothing reads are left out.
  Steps schedule(const Matrix& repeats) const;

  // The schedule with the fewest repeats in which each stage begins with only the `held` tensors,
  // and those that cannot be made again.
  Steps complete(const Matrix& held) const;

  // The staged schedule nearest to a valid one. A staged one loses only repeats that nothing reads.
  Steps restage(const Steps& steps) const;

 private:
  const Problem& problem_;
  std::vector<OpId> last_run_;   // for each op, the last stage in which it may run
  std::vector<OpId> last_read_;  // for each tensor, the last stage that may read it
};

// The same problem, in which first runs must keep the plain order.
Problem in_plain_order(Problem problem);

}  // namespace remate
