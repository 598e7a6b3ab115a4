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

std::int64_t largest_unfolding(std::int64_t positions, std::int64_t patch, std::int64_t channels,
                               std::int64_t item_bytes) {
  constexpr double cache_bytes = 30 << 20;
  const std::int64_t unfolded = positions * patch;
  if (unfolded == 0) return 0;
  // The buffer's share of the three matrices only falls as the image shrinks.
  const double share = static_cast<double>(unfolded) /
                       static_cast<double>(unfolded + (positions + patch) * channels);
  const auto filling = static_cast<std::int64_t>(std::ceil(share * cache_bytes));
  // The number of images is rounded up, so one more may come on top.
  const std::int64_t one_image = unfolded * item_bytes;
  return std::max(one_image, filling + std::min(one_image, filling));
}

}  // namespace remate
