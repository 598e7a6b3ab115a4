#include "batch/largest.hpp"

#include <algorithm>
#include <cmath>

namespace remate {

std::int64_t largest_within(Bytes budget, SizeTry known, std::int64_t most,
                            const std::function<Bytes(std::int64_t)>& bytes_at) {
  constexpr double tolerance = 0.02;
  constexpr int most_secants = 6;  // after which it halves the range, which cannot stall
  std::int64_t fitting = 0, failing = most + 1;
  SizeTry earlier;
  for (int round = 0;; ++round) {
    if (known.bytes <= budget) {
      fitting = std::max(fitting, std::min(known.size, most));
    } else {
      failing = std::min(failing, known.size);
    }
    if (failing - fitting <= std::max(1.0, tolerance * fitting)) return fitting;
    double next = known.bytes <= budget ? 2.0 * known.size : known.size / 2.0;
    const double slope = 1.0 * (known.bytes - earlier.bytes) / (known.size - earlier.size);
    if (round >= most_secants && failing <= most) {
      next = (fitting + failing) / 2.0;
    } else if (round > 0 && slope > 0) {
      next = known.size + (budget - known.bytes) / slope;
      if (next < fitting + std::max(1.0, tolerance * fitting) && fitting == known.size)
        return fitting;
      if (next > 1 / tolerance) next *= 1 - tolerance / 2;  // so that it is likely to fit
    }
    const auto size = static_cast<std::int64_t>(std::clamp(next, fitting + 1.0, failing - 1.0));
    earlier = known;
    known = {size, bytes_at(size)};
  }
}

}  // namespace remate
