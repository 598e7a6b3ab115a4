// The search for the largest batch or length, in which each try is a whole estimate.
#include "batch/largest.hpp"

#include <gtest/gtest.h>

namespace remate {
namespace {

TEST(LargestWithin, ComesNearTheLimitInAFewTriesAndNeverPassesIt) {
  const std::vector<std::function<Bytes(std::int64_t)>> shapes{
      [](std::int64_t size) { return 5000 + 7 * size; },
      [](std::int64_t size) { return 5000 + size + size * size / 100; },
      [](std::int64_t size) { return std::max<Bytes>(9000, 3 * size); }};
  for (const auto& bytes_at : shapes) {
    for (const Bytes budget : {4000, 5100, 10'000, 300'000}) {
      for (const std::int64_t start : {1, 100, 50'000}) {
        std::int64_t exact = 0;
        while (exact < 60'000 && bytes_at(exact + 1) <= budget) ++exact;
        int tries = 0;
        const std::int64_t found =
            largest_within(budget, {start, bytes_at(start)}, 60'000, [&](std::int64_t size) {
              ++tries;
              return bytes_at(size);
            });
        EXPECT_LE(found, exact);
        EXPECT_GE(found, 0.96 * exact - 0.5) << budget << " from " << start;
        EXPECT_LE(tries, 25);
      }
    }
  }
}

}  // namespace
}  // namespace remate
