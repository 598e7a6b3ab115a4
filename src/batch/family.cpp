#include "batch/family.hpp"

#include <algorithm>
#include <cmath>
#include <functional>

namespace remate {

bool covers(const BatchShapes& bound, const BatchShapes& shapes) {
  return std::ranges::equal(bound, shapes, [](const auto& most, const auto& sizes) {
    return std::ranges::equal(most, sizes, std::greater_equal());
  });
}

void ShapeHistory::add(const BatchShapes& shapes) {
  const auto same_rank = [](const auto& one, const auto& other) {
    return one.size() == other.size();
  };
  if (!std::ranges::equal(first_, shapes, same_rank)) first_ = smallest_ = largest_ = shapes;
  for (std::size_t tensor = 0; tensor < shapes.size(); ++tensor) {
    for (std::size_t axis = 0; axis < shapes[tensor].size(); ++axis) {
      smallest_[tensor][axis] = std::min(smallest_[tensor][axis], shapes[tensor][axis]);
      largest_[tensor][axis] = std::max(largest_[tensor][axis], shapes[tensor][axis]);
    }
  }
}

BatchShapes ShapeHistory::bound(double growth) const {
  BatchShapes result = largest_;
  for (std::size_t tensor = 0; tensor < result.size(); ++tensor) {
    for (std::size_t axis = 0; axis < result[tensor].size(); ++axis) {
      std::int64_t& most = result[tensor][axis];
      const std::int64_t usual = (axis == 0 ? first_ : smallest_)[tensor][axis];
      if (most <= std::max<std::int64_t>(0, usual)) continue;
      most = static_cast<std::int64_t>(std::ceil(growth * static_cast<double>(most)));
    }
  }
  return result;
}

}  // namespace remate
