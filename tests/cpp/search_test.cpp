// The search and the bound against the simulator and against exhaustive search.
#include <gtest/gtest.h>

#include "bound/bound.hpp"
#include "exhaustive.hpp"
#include "graph/structure.hpp"
#include "graphs.hpp"
#include "schedule/simulate.hpp"
#include "search/seeds.hpp"
#include "search/straighten.hpp"
#include "search/walk.hpp"

namespace remate {
namespace {

Simulation simulate_plain(const Graph& graph) {
  return simulate(graph, plain_steps(graph));
}

TEST(Timeline, AgreesWithTheSimulatorAfterEveryMoveAndUndo) {
  int kept = 0;
  int with_repeats = 0;
  for (int seed = 0; seed < 60; ++seed) {
    // The largest have more buckets than regions.
    const Graph graph = random_graph(seed % 20 == 0 ? 1200 : 5 + seed, seed);
    const Simulation plain = simulate_plain(graph);
    const Problem problem = make_problem(graph);
    Walk walk(problem, plain_steps(graph), Objective(plain.peak_bytes / 2, 1), seed);
    Timeline& timeline = walk.timeline;
    for (int move = 0; move < 800; ++move) {
      const Steps before = timeline.steps();
      walk.last_edit.reset();  // a place does not outlast a rebalance
      Score score;
      walk.objective.evaluate(timeline, score);
      const bool moved = move % 4 == 0   ? recompute(walk, score, score.energy + 1)
                         : move % 4 == 1 ? shift(walk, score)
                         : move % 4 == 2 ? exchange(walk, score, score.energy)
                                         : forget(walk);
      walk.objective.evaluate(timeline, score);
      if (moved && timeline.edits_are_legal() && walk.random.chance(0.7)) {
        timeline.commit();
        ++kept;
      } else {
        timeline.undo();
        ASSERT_EQ(timeline.steps(), before);
      }
      if (move % 100 == 0) timeline.rebalance();
      const Simulation expected = simulate(graph, timeline.steps());
      walk.objective.evaluate(timeline, score);
      ASSERT_EQ(score.peak_bytes, expected.peak_bytes) << seed << ", move " << move;
      ASSERT_EQ(memory_by_step(problem, timeline.steps()), expected.memory);
      ASSERT_NEAR((1 + timeline.overhead()) * plain.cost, expected.cost, 1e-6);
      with_repeats += timeline.repeated_ops().empty() ? 0 : 1;
    }
  }
  EXPECT_GT(kept, 5000);
  EXPECT_GT(with_repeats, 5000);
}

TEST(Straighten, UndoesOnlyTheShiftsThatSaveNothing) {
  // Two branches. The plain order holds both of their large tensors at once.
  const Graph graph = make_graph({100, 100, 1, 1},
                                 {{.cost = 1, .outputs = {0}},
                                  {.cost = 1, .outputs = {1}},
                                  {.cost = 1, .inputs = {0}, .outputs = {2}},
                                  {.cost = 1, .inputs = {1}, .outputs = {3}}},
                                 {2, 3});
  const Problem problem = make_problem(graph);
  const Steps shifted{0, 2, 1, 3};
  const auto straightened = [&](Bytes limit, bool is_late) {
    return straighten(problem, shifted, plain_steps(graph), limit, [=] { return is_late; });
  };
  EXPECT_EQ(straightened(201, false), plain_steps(graph));
  EXPECT_EQ(straightened(200, false), shifted);
  EXPECT_EQ(straightened(201, true), shifted);
}

TEST(Objective, TheSoftPenaltyRewardsRoomToSpareWhereMemoryWasShort) {
  const Graph graph = chain_graph(10);
  const Problem problem = make_problem(graph);
  Timeline timeline(problem, plain_steps(graph));
  const Bytes peak = simulate_plain(graph).peak_bytes;
  Objective objective(peak - 500, 1);
  objective.set_softness(1000);
  Score score;
  objective.evaluate(timeline, score);
  EXPECT_GT(score.penalty, 0);
  EXPECT_DOUBLE_EQ(objective.relief(score, 0, PeakTree::max_regions, 500), score.penalty);
  objective.adapt(score);

  objective.set_target(peak);
  objective.evaluate(timeline, score);
  EXPECT_GT(objective.relief(score, 0, PeakTree::max_regions, 1), 0);
  objective.set_softness(0);
  objective.evaluate(timeline, score);
  EXPECT_EQ(score.penalty, 0);
}

TEST(Lottery, DrawsNearAnyOpOnlyTensorsThatTakeRoom) {
  const Problem problem = make_problem(chain_graph(1000));
  const Lottery lottery(problem);
  Random random(0);
  for (OpId op = 0; op < problem.op_count(); ++op) {
    const Problem::Tensor& tensor = problem.tensors[lottery.draw_near(op, random)];
    ASSERT_GT(tensor.bytes, 0);
    ASSERT_LT(std::abs(tensor.producer - op), 150);
  }
}

TEST(Seeds, AreValidOnAnyGraph) {
  int cuts = 0;
  for (int seed = 0; seed < 400; ++seed) {
    const Graph graph = random_graph(5 + seed / 3, seed);
    const Problem problem = make_problem(graph);
    const Steps order = tidy_order(problem);
    const Bytes peak = simulate(graph, order).peak_bytes;
    EXPECT_EQ(order.size(), graph.ops.size());
    if (const auto steps = binomial_schedule(problem, order, peak, 1000)) {
      EXPECT_LE(simulate(graph, *steps).peak_bytes, peak);
    }
    for (OpId pivot = 0; pivot < problem.op_count(); pivot += 3) {
      for (const Cut& cut : bound_at(problem, pivot, peak * 3 / 4, [] { return false; }).cuts) {
        EXPECT_NO_THROW(simulate(graph, follow_cut(problem, order, pivot, cut))) << seed;
        ++cuts;
      }
    }
  }
  EXPECT_GT(cuts, 100);
}

TEST(Bound, DropsOnlyAsManyEqualTensorsAsTheBudgetNeeds) {
  // Ten ops each make 100 bytes. The pivot waits for them, and the last op reads them all.
  const OpId pivot = 10;
  std::vector<Op> ops(pivot + 2);
  for (OpId op = 0; op <= pivot; ++op) {
    ops[op].outputs = {op};
    ops.back().inputs.push_back(op);
    if (op < pivot) ops[pivot].after.push_back(op);
  }
  const Problem problem = make_problem(make_graph(std::vector<Bytes>(pivot + 1, 100), ops));
  const std::vector<Cut> cuts = bound_at(problem, pivot, 750, [] { return false; }).cuts;
  ASSERT_EQ(cuts.size(), 2);
  EXPECT_EQ(cuts[0].peak_bytes, 800);
  EXPECT_EQ(cuts[1].peak_bytes, 700);
  EXPECT_EQ(std::ranges::count(cuts[1].runs_again, true), 4);
}

TEST(Bound, IsNeverAboveTheOptimum) {
  int positive = 0;
  int impossible = 0;
  for (int seed = 0; seed < 1500; ++seed) {
    const Graph graph = random_graph(5 + seed % 5, seed);
    const Simulation plain = simulate_plain(graph);
    const Problem problem = make_problem(graph);
    const PlanOptions options{.threads = 1};
    Workers workers(options);
    for (Bytes budget = plain.peak_bytes - 10; budget >= largest_op_memory(problem); budget -= 20) {
      const Bound bound = prove_bound(problem, budget, workers);
      const std::optional<double> optimum = optimal_cost(graph, budget, false);
      impossible += bound.peak_bytes > budget ? 1 : 0;
      if (!optimum) continue;
      ASSERT_LE(bound.peak_bytes, budget) << seed;
      ASSERT_LE((1 + bound.overhead) * plain.cost, *optimum) << seed << ", budget " << budget;
      positive += bound.overhead > 0 ? 1 : 0;
    }
  }
  EXPECT_GT(positive, 50);
  EXPECT_GT(impossible, 50);
}

TEST(Search, FindsTheOptimumOfTinyGraphs) {
  int with_repeats = 0;
  for (int seed = 0; seed < 200; ++seed) {
    const Graph graph = random_graph(5 + seed % 4, seed);
    for (Bytes budget = simulate_plain(graph).peak_bytes - 10; budget > 0; budget -= 20) {
      const std::optional<double> optimum = optimal_cost(graph, budget, true);
      if (!optimum) break;
      Plan found;
      EXPECT_NO_THROW(found = plan(graph, {.bytes = budget})) << seed << ", budget " << budget;
      EXPECT_EQ(found.cost, *optimum) << seed << ", budget " << budget;
      with_repeats += found.overhead > 0 ? 1 : 0;
    }
  }
  EXPECT_GT(with_repeats, 20);
}

}  // namespace
}  // namespace remate
