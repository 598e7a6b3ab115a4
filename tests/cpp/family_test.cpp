// The bound on the shapes that one plan serves.
#include "batch/family.hpp"

#include <gtest/gtest.h>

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

}  // namespace
}  // namespace remate
