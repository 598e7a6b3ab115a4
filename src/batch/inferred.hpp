// Checks the sizes that a family's step infers, as `reshape(x, [-1, k])` does its first.
//
// Such a size falls as k rises, unless x rises with k, so its value at the family's bound need not
// be its largest. It is a product of powers of the batch's sizes, and so is linear in their
// logarithms. A few batches that are sized in full therefore settle it for all that they span.
#pragma once

#include <cstdint>
#include <optional>
#include <set>
#include <vector>

#include "batch/family.hpp"

namespace remate {

class InferredSizes {
 public:
  InferredSizes(BatchShapes bound, std::vector<std::int64_t> sizes_at_bound);

  // Whether the batches so far show that this one infers no size above the bound's.
  bool are_known_to_fit(const BatchShapes& shapes) const;

  // Learns from a batch that was sized in full, and returns whether its sizes fit.
  bool add(const BatchShapes& shapes, const std::vector<std::int64_t>& sizes);

 private:
  // Logarithms of sizes over the bound's.
  struct Sample {
    std::vector<double> given;
    std::vector<double> inferred;
  };

  std::optional<Sample> beyond_basis(const BatchShapes& shapes,
                                     const std::vector<std::int64_t>& sizes) const;

  BatchShapes bound_;
  std::vector<std::int64_t> sizes_at_bound_;
  std::vector<Sample> basis_;  // orthonormal in `given`
  std::set<BatchShapes> fitting_;
};

}  // namespace remate
