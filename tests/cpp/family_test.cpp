// The bound on the shapes that one plan serves.
#include "batch/family.hpp"

#include <gtest/gtest.h>

#include <algorithm>

#include "batch/inferred.hpp"

namespace remate {
namespace {

TEST(Family, ABoundCoversOnlySmallerSizesOfItsOwnRanks) {
  const BatchShapes bound{{8, 100}, {8}};
  EXPECT_TRUE(covers(bound, bound));
  EXPECT_TRUE(covers(bound, {{3, 1}, {3}}));
  EXPECT_FALSE(covers(bound, {{3, 101}, {3}}));
  EXPECT_FALSE(covers(bound, {{3}, {3}}));
  EXPECT_FALSE(covers(bound, {{3, 1}}));
}

TEST(Family, OnlySizesThatHaveVariedGetRoom) {
  ShapeHistory history;
  history.add({{8, 101, 16}});
  history.add({{3, 90, 16}});
  EXPECT_EQ(history.bound(1), (BatchShapes{{8, 101, 16}}));
  EXPECT_EQ(history.bound(1.5), (BatchShapes{{8, 152, 16}}));
  history.add({{10, 90, 16}});
  EXPECT_EQ(history.bound(1.5), (BatchShapes{{15, 152, 16}}));
}

TEST(Family, OtherRanksStartTheHistoryAgain) {
  ShapeHistory history;
  history.add({{8, 100}});
  history.add({{4}});
  EXPECT_EQ(history.bound(2), (BatchShapes{{4}}));
}

TEST(Family, NoSmallerImageIsUnfoldedIntoALargerBuffer) {
  constexpr std::int64_t patch = 288, channels = 32, cache = (30 << 20) / 4;
  std::int64_t worst = 0;
  for (std::int64_t positions = 1; positions < 80'000; ++positions) {
    const std::int64_t work = positions * (patch + channels) + patch * channels;
    worst = std::max(worst, (cache + work - 1) / work * positions * patch * 4);
    const std::int64_t bound = largest_unfolding(positions, patch, channels, 4);
    ASSERT_GE(bound, worst) << positions;
    ASSERT_LE(bound, worst * 3 / 2) << positions;
  }
}

TEST(Family, TwoBatchesSettleASizeThatIsInferredFromTwoOthers) {
  InferredSizes groups({{128}, {16}}, {128 / 16});
  EXPECT_FALSE(groups.are_known_to_fit({{32}, {8}}));
  EXPECT_TRUE(groups.add({{32}, {8}}, {4}));
  EXPECT_TRUE(groups.are_known_to_fit({{8}, {4}}));  // the same step again
  EXPECT_FALSE(groups.are_known_to_fit({{64}, {16}}));
  EXPECT_TRUE(groups.add({{64}, {16}}, {4}));
  for (std::int64_t length = 1; length <= 128; ++length) {
    for (std::int64_t size = 1; size <= 16; ++size) {
      EXPECT_EQ(groups.are_known_to_fit({{length}, {size}}), length <= 8 * size);
    }
  }
  EXPECT_FALSE(groups.add({{128}, {8}}, {16}));
  EXPECT_FALSE(groups.are_known_to_fit({{128}, {8}}));
}

TEST(Family, SizesThatHaveBeenEqualSoFarAreNotTakenForOne) {
  InferredSizes quotient({{16}, {16}}, {1});
  EXPECT_TRUE(quotient.add({{8}, {8}}, {1}));
  EXPECT_TRUE(quotient.are_known_to_fit({{3}, {3}}));
  EXPECT_FALSE(quotient.are_known_to_fit({{16}, {1}}));
}

TEST(Family, AnEmptyBatchTeachesNothingAboutOthers) {
  InferredSizes length({{8, 0}}, {8});
  EXPECT_FALSE(length.are_known_to_fit({{0, 0}}));
  EXPECT_TRUE(length.add({{0, 0}}, {0}));
  EXPECT_TRUE(length.are_known_to_fit({{0, 0}}));
  EXPECT_FALSE(length.are_known_to_fit({{4, 0}}));
  EXPECT_TRUE(length.add({{4, 0}}, {4}));
  EXPECT_TRUE(length.are_known_to_fit({{5, 0}}));
  EXPECT_FALSE(length.are_known_to_fit({{5}}));
}

}  // namespace
}  // namespace remate
