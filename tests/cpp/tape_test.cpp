#include <gtest/gtest.h>

#include "toy_framework.hpp"

namespace remate::toy {
namespace {

using Sums = std::vector<std::int64_t>;

constexpr std::int64_t length = 100;
constexpr Bytes vector_bytes = 8 * length;
constexpr Bytes tight = 9 * vector_bytes;
constexpr Bytes ample = 1000 * vector_bytes;

Function in_place(Function function) {
  function.is_in_place = true;
  return function;
}

class Tape : public testing::Test {
 protected:
  Tape() { allocator() = {}; }

  // Saves 1, 2, 3 and so on, and checks that backward reads those. Returns whether it planned.
  bool count_to(int depth, Bytes budget, std::int64_t size = length) {
    const Vector batch(Sums(size, 0));
    allocator() = {.level = allocator().level};
    Step step(experience, batch);
    Sums expected;
    {
      Vector hidden = batch;
      for (int layer = 1; layer <= depth; ++layer) {
        hidden = step.call(add_one, hidden);
        step.save(hidden);
        expected.insert(expected.begin(), layer * size);
      }
    }
    was_recorded = step.tape->is_recording();
    EXPECT_EQ(step.backward(budget), expected);
    EXPECT_LE(allocator().peak, budget);
    EXPECT_EQ(allocator().level, batch.bytes);
    return step.was_planned;
  }

  Function add_one{"add_one", [](std::int64_t number) { return number + 1; }};
  Function triple = in_place({"triple", [](std::int64_t number) { return 3 * number; }});
  std::shared_ptr<tape::Experience> experience = std::make_shared<tape::Experience>();
  bool was_recorded = false;
};

TEST_F(Tape, ARepeatedStepIsNeitherMeasuredNorPlanned) {
  EXPECT_TRUE(count_to(20, tight));
  const int first_runs = allocator().runs;
  EXPECT_FALSE(count_to(20, tight));
  EXPECT_EQ(allocator().measurements, 0);
  EXPECT_GT(allocator().runs, 20);
  EXPECT_LE(allocator().runs, first_runs - 15);  // forward kept what the plan needs
}

TEST_F(Tape, OnlyASmallerSizeReusesThePlan) {
  count_to(20, tight);
  EXPECT_FALSE(count_to(20, tight, length - 7));
  EXPECT_EQ(allocator().measurements, 0);
  EXPECT_TRUE(count_to(20, tight, length + 30));
  EXPECT_FALSE(count_to(20, tight, length + 20));
}

TEST_F(Tape, EachPathHasAPlanOfItsOwn) {
  EXPECT_TRUE(count_to(20, tight));
  EXPECT_TRUE(count_to(26, tight));
  EXPECT_TRUE(count_to(14, tight));
  for (const int depth : {20, 26, 14}) EXPECT_FALSE(count_to(depth, tight));
}

TEST_F(Tape, SmallBatchesThatKeepComingGetTheirOwnPlan) {
  count_to(20, tight);
  int plans = 0;
  for (int step = 0; step < 40; ++step) plans += count_to(20, tight, length / 4);
  EXPECT_EQ(plans, 1);
  EXPECT_EQ(allocator().runs, 20);
}

TEST_F(Tape, WhatIsKeptOfPathsIsBounded) {
  for (int depth = 1; depth < 50; ++depth) count_to(depth, ample);
  EXPECT_LE(experience->routes.size(), 32U);
}

TEST_F(Tape, WithRoomToSpareAKnownStepIsNotRecorded) {
  count_to(20, ample);
  EXPECT_TRUE(was_recorded);
  EXPECT_FALSE(count_to(20, ample));
  EXPECT_FALSE(was_recorded);
  EXPECT_EQ(allocator().runs, 20);
}

TEST_F(Tape, ASmallerBatchIsRecordedOnceWithoutBeingPlanned) {
  count_to(20, ample);
  for (const bool is_first : {true, false}) {
    EXPECT_FALSE(count_to(20, ample, length - 7));
    EXPECT_EQ(was_recorded, is_first);
  }
}

TEST_F(Tape, AnErraticCallIsPlannedAtEachSize) {
  add_one.has_erratic_workspace = true;
  count_to(20, ample);
  EXPECT_TRUE(count_to(20, ample, length - 7));
  for (const std::int64_t size : {length, length - 7}) {
    EXPECT_FALSE(count_to(20, ample, size));
    EXPECT_FALSE(was_recorded);
  }
}

TEST_F(Tape, AStepWhoseSizesComeFromDataIsAlwaysRecorded) {
  add_one.has_dynamic_shape = true;
  count_to(20, ample);
  EXPECT_FALSE(count_to(20, ample));
  EXPECT_TRUE(was_recorded);
}

TEST_F(Tape, AStepThatStraysIsRecordedFromThere) {
  count_to(4, 16 * vector_bytes);
  count_to(4, 16 * vector_bytes);
  EXPECT_FALSE(was_recorded);
  EXPECT_TRUE(count_to(30, 16 * vector_bytes));
  EXPECT_TRUE(was_recorded);
}

TEST_F(Tape, ACallThatIsRepeatedReadsTheValueFromBeforeAWrite) {
  const Vector batch(Sums(length, 1));
  Step step(experience, batch);
  {
    const Vector hidden = step.call(add_one, batch);
    step.save(step.call(add_one, hidden));
    step.save(step.call(add_one, step.call(triple, hidden)));
    step.call(triple, batch);
  }
  const int runs = allocator().runs;
  EXPECT_EQ(step.backward(ample), (Sums{7 * length, 3 * length}));
  EXPECT_GT(allocator().runs, runs);
  EXPECT_EQ(batch.memory->numbers.front(), 3);
}

TEST_F(Tape, ASecondBackwardRepeatsOnlyIfThereIsNoRoom) {
  for (const Bytes budget : {ample, tight}) {
    const Vector batch(Sums(length, 0));
    Step step(std::make_shared<tape::Experience>(), batch);
    {
      Vector hidden = batch;
      for (int layer = 0; layer < 20; ++layer) step.save(hidden = step.call(add_one, hidden));
    }
    allocator() = {.level = allocator().level};
    const Sums first = step.backward(budget, true);
    const int runs = allocator().runs;
    EXPECT_EQ(step.backward(budget), first);
    EXPECT_EQ(allocator().runs > runs, budget == tight);
    EXPECT_LE(allocator().peak, budget);
  }
}

TEST_F(Tape, WhatARecordedBackwardReadsCanBeDroppedAgain) {
  const Vector batch(Sums(length, 0));
  Step step(experience, batch);
  Sums expected;
  {
    Vector hidden = batch;
    for (int layer = 1; layer <= 12; ++layer) {
      step.save(hidden = step.call(add_one, hidden));
      expected.insert(expected.begin(), layer * length);
    }
  }
  for (int layer = 12; layer >= 1; --layer) {
    step.save(step.call(add_one, step.recall(layer - 1)));
    expected.insert(expected.begin(), (layer + 1) * length);
  }
  EXPECT_EQ(step.backward(tight), expected);
  EXPECT_LE(allocator().peak, tight);
}

TEST_F(Tape, ADecisionRunsOnce) {
  std::int64_t drawn = 0;
  Function choose("choose", [&](std::int64_t /*number*/) { return drawn; });
  choose.decides = true;
  const Vector batch(Sums(length, 0));
  Step step(experience, batch);
  step.save(step.call(add_one, step.call(choose, batch)));
  drawn = 5;
  EXPECT_EQ(step.backward(ample), Sums{length});
}

TEST_F(Tape, AnOpThatWritesUnseenIsNotTrustedAgain) {
  Function spoil("spoil", std::identity{});
  spoil.writes_unseen = true;
  const Vector batch(Sums(length, 0));
  Step step(experience, batch);
  {
    const Vector hidden = step.call(add_one, batch);
    step.save(step.call(spoil, hidden));
    step.save(step.call(add_one, hidden));
  }
  EXPECT_EQ(step.backward(ample), (Sums{3 * length, length}));
  EXPECT_TRUE(experience->untrusted_operations.contains(spoil.key));
}

TEST_F(Tape, AnInputThatChangedAfterForwardIsRefused) {
  const Vector batch(Sums(length, 0));
  Step step(experience, batch);
  step.save(step.call(add_one, batch));
  ++batch.memory->version;
  EXPECT_THROW(step.backward(ample), tape::Unsupported);
}

TEST_F(Tape, ALongChainIsDroppedWithoutRecursion) {
  const Vector batch(Sums(1, 0));
  {
    Step step(experience, batch);
    Vector hidden = batch;
    for (int layer = 0; layer < 200'000; ++layer) hidden = step.call(add_one, hidden);
    step.save(hidden);
  }
  EXPECT_EQ(allocator().level, batch.bytes);
}

}  // namespace
}  // namespace remate::toy
