// Bytes and costs in ranges that suit a solver's tolerances.
#pragma once

#include <algorithm>
#include <bit>
#include <cstdint>
#include <numeric>

#include "schedule/problem.hpp"

namespace remate {

// The plain step's cost in the program's units, large so that an op's is seldom near a tolerance.
inline constexpr double plain_cost_units = 1 << 14;

class ByteScale {
 public:
  // `room` is the most bytes that a row will allow.
  ByteScale(const Problem& problem, Bytes room) {
    for (const Problem::Tensor& tensor : problem.tensors) grain_ = std::gcd(grain_, tensor.bytes);
    for (const Problem::Op& op : problem.ops) grain_ = std::gcd(grain_, op.workspace);
    grain_ = std::max<Bytes>(grain_, 1);
    const auto grains = static_cast<std::uint64_t>(std::max<Bytes>(room, 0) / grain_);
    grains_per_unit_ = static_cast<double>(std::bit_ceil(grains / most_units + 1));
  }

  // Exact for any sum of the problem's sizes. A budget is rounded down to the nearest such sum.
  double operator()(Bytes bytes) const {
    const Bytes grains = bytes / grain_;
    return static_cast<double>(grains) / grains_per_unit_;
  }

 private:
  static constexpr std::uint64_t most_units = 1024;

  Bytes grain_ = 0;
  double grains_per_unit_ = 1;
};

}  // namespace remate
