#include "tape/tiles.hpp"

#include <gtest/gtest.h>

namespace remate::tape {
namespace {

constexpr Bytes mebibyte = 1 << 20;

TileRule rule_with(Bytes budget_bytes) {
  TileRule rule;
  rule.open_step(budget_bytes, 100 * mebibyte, 256);
  return rule;
}

TEST(Tiles, ALossIsSplitOnlyIfItIsLargeAndRoomIsShort) {
  EXPECT_FALSE(rule_with(1000 * mebibyte).splits_loss(100 * mebibyte, 200 * mebibyte));
  EXPECT_TRUE(rule_with(1000 * mebibyte).splits_loss(100 * mebibyte, 400 * mebibyte));
  EXPECT_TRUE(rule_with(0).splits_loss(2 * mebibyte, 0));
  EXPECT_FALSE(rule_with(0).splits_loss(mebibyte, 0));
}

TEST(Tiles, AShorterBatchSplitsItsLossAsTheLongerOneDid) {
  TileRule rule = rule_with(1000 * mebibyte);
  EXPECT_FALSE(rule.splits_loss(10 * mebibyte, 0));
  EXPECT_TRUE(rule.splits_loss(200 * mebibyte, 0));
  EXPECT_TRUE(rule.splits_loss(10 * mebibyte, 0));
}

TEST(Tiles, LessRoomMeansMoreTiles) {
  const auto count = [](Bytes budget) {
    return rule_with(budget).count_tiles(4096, 4096, 64 * mebibyte, false);
  };
  EXPECT_EQ(count(10'000 * mebibyte), 1);
  EXPECT_GT(count(300 * mebibyte), 1);
  EXPECT_GT(count(150 * mebibyte), count(300 * mebibyte));
  EXPECT_EQ(count(0), 32);
}

TEST(Tiles, NarrowOrShortTensorsAreWhole) {
  EXPECT_EQ(rule_with(0).count_tiles(65'536, 256, 64 * mebibyte, false), 1);
  EXPECT_EQ(rule_with(0).count_tiles(100, 65'536, 25 * mebibyte, false), 1);
}

TEST(Tiles, ABudgetThatAPlanHasSetChangesNoCount) {
  TileRule rule = rule_with(0);
  rule.open_step(10'000 * mebibyte, 0, 256);
  EXPECT_EQ(rule.count_tiles(4096, 4096, 64 * mebibyte, false), 32);
}

TEST(Tiles, AHeadIsWholeIfItsTilesWouldTakeMore) {
  EXPECT_TRUE(head_gains_by_tiles(8, 800, 800, 100));
  EXPECT_FALSE(head_gains_by_tiles(2, 800, 800, 0));
  EXPECT_FALSE(head_gains_by_tiles(8, 800, 800, 300));
}

TEST(Tiles, ALossTileIsAlignedAndThereAreAtMost64) {
  EXPECT_EQ(rows_in_a_loss_tile(1024, 200'000, false), 16);
  EXPECT_EQ(rows_in_a_loss_tile(1025, 200'000, false), 32);
  EXPECT_EQ(rows_in_a_loss_tile(1024, 200'000, true), 96);
}

TEST(Tiles, VectorsAreFullOnlyIfEachThreadGetsWholeOnes) {
  EXPECT_TRUE(fills_vectors(1 << 24, 1 << 20, 8));
  EXPECT_FALSE(fills_vectors(1 << 24, 1 << 20, 6));
  EXPECT_FALSE(fills_vectors((1 << 24) + 8, 1 << 20, 1));
}

}  // namespace
}  // namespace remate::tape
