// A step's graph at any batch size, worked out from graphs at other sizes.
#pragma once

#include <cstdint>
#include <map>
#include <vector>

#include "remate/graph.hpp"

namespace remate {

using BatchSize = std::int64_t;

inline constexpr BatchSize max_batch = BatchSize{1} << 30;

class BatchScaling {
 public:
  // From captures at two or more sizes. Sizes that are linear in the batch come out exact, and with
  // three captures so do quadratic ones. Ops and tensors are matched by name, and InputError is
  // thrown if more than a few ops have no match.
  explicit BatchScaling(const std::map<BatchSize, Graph>& captures);

  // An estimate from one graph: what looks like an activation or its gradient is proportional.
  BatchScaling(const Graph& graph, BatchSize batch);

  // A schedule that is valid at one size is valid at all.
  Graph at(BatchSize batch) const;

 private:
  // bytes(b) = bytes(batch_) + (b - batch_) * (slope + bend * (b - previous_batch_))
  struct Growth {
    double slope = 0;
    double bend = 0;
  };

  Graph graph_;
  BatchSize batch_ = 1;
  BatchSize previous_batch_ = 0;
  std::vector<Growth> tensors_;
  std::vector<Growth> workspaces_;
};

// Stands in for probing at `factor` times the batch. Tensors grow as they do from `before` to
// `after`, unprobed captures at the two sizes. Workspace is taken as proportional, which errs high.
Graph resize_probed(Graph probed, const Graph& before, const Graph& after, double factor);

}  // namespace remate
