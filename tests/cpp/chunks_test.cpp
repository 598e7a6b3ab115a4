// The chunks in which an offloaded optimizer steps.
#include "offload/chunks.hpp"

#include <gtest/gtest.h>

namespace remate {
namespace {

TEST(UpdateChunks, SmallParametersShareAChunkAndALargeOneHasItsOwn) {
  const auto chunks = update_chunks({{60, 0, 40, 3000, 50}, {50}}, 1);
  EXPECT_EQ(chunks, (std::vector<std::vector<Chunk>>{{{0, 3}, {3, 4}, {4, 5}}, {{0, 1}}}));
}

TEST(UpdateChunks, NoChunkOutgrowsTheLargestParameterUnlessItWouldBeTooSmallToMove) {
  const std::vector<Bytes> sizes(1000, 10);
  EXPECT_EQ(update_chunks({sizes}, 1)[0].size(), 1000U);
  EXPECT_EQ(update_chunks({sizes}, 100)[0].size(), 100U);
}

}  // namespace
}  // namespace remate
