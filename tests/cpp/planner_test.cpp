// What remate::plan promises.
#include <gtest/gtest.h>

#include <cmath>
#include <thread>

#include "exhaustive.hpp"
#include "expect_error.hpp"
#include "graph/structure.hpp"
#include "graphs.hpp"
#include "planner/sweep.hpp"
#include "remate/plan.hpp"

namespace remate {
namespace {

constexpr Budget smallest{.kind = Budget::Kind::smallest};

// Room for some activations of a chain, above the resident one.
Budget room_for(int activations) {
  return {.bytes = Bytes{1000} * (activations + 1)};
}

BudgetError refusal(const Graph& graph, const Budget& budget) {
  try {
    plan(graph, budget);
  } catch (const BudgetError& error) {
    return error;
  }
  throw std::logic_error("the budget was not refused");
}

TEST(Plan, IsThePlainStepWhenThatFits) {
  const Graph graph = updated_chain_graph(10);
  int reports = 0;
  const Plan result =
      plan(graph, parse_budget("100%"), {.on_progress = [&](const Progress&) { ++reports; }});
  EXPECT_EQ(result.steps, plain_steps(graph));
  EXPECT_EQ(result.budget_bytes, result.plain_peak_bytes);
  EXPECT_EQ(result.overhead, 0);
  EXPECT_EQ(result.solver, "auto");
  EXPECT_EQ(reports, 0);
}

TEST(Plan, HandlesGraphsWithNothingToPlan) {
  const Graph no_ops = make_graph({100}, {});
  EXPECT_EQ(plan(no_ops, smallest).peak_bytes, 100);
  EXPECT_EQ(refusal(no_ops, {.bytes = 99}).smallest_budget(), 100);
  EXPECT_EQ(plan(make_graph({0}, {{.outputs = {0}}}), smallest).steps, std::vector<OpId>{0});
}

TEST(Plan, RoundsAShareDownToWholeBytes) {
  const Graph graph = make_graph({1000}, {{.outputs = {0}}});
  EXPECT_EQ(plan(graph, parse_budget("115%")).budget_bytes, 1150);
  EXPECT_EQ(plan(graph, parse_budget("100.19%")).budget_bytes, 1001);
}

TEST(Plan, RefusesBadArguments) {
  const Graph graph = chain_graph(3);
  const auto refuses = [&](const Budget& budget, const PlanOptions& options, const char* words) {
    expect_error<InputError>([&] { plan(graph, budget, options); }, words);
  };
  refuses(parse_budget("auto"), {}, "only a front end");
  refuses({.bytes = 0}, {}, "more than zero");
  refuses({.kind = Budget::Kind::share, .share = NAN}, {}, "share");
  refuses(smallest, {.solver = "best"}, "unknown solver 'best': choose from auto");
  refuses(smallest, {.time_limit = 0}, "time limit");
  refuses(smallest, {.time_limit = NAN}, "time limit");
  refuses(smallest, {.threads = -1}, "threads");
  expect_error<InputError>([] { plan(make_graph({-1}, {}), smallest); }, "negative");
}

TEST(Plan, RepeatsFromASeedOnAnyNumberOfThreads) {
  const Graph graph = random_graph(30, 4);
  const Budget budget{.bytes = plan(graph, smallest).budget_bytes};
  const Plan first = plan(graph, budget, {.threads = 1, .seed = 7});
  EXPECT_GT(first.overhead, first.overhead_bound * 1.01);  // so the search ran to its end
  EXPECT_EQ(plan(graph, budget, {.threads = 5, .seed = 7}), first);
  EXPECT_EQ(plan(graph, budget, {.time_limit = 1e6, .seed = 7}), first);
}

TEST(Plan, StopsAtTheBound) {
  // The plain peak is 101 activations, and each one less costs one more run.
  const Plan result = plan(chain_graph(100), room_for(61));
  EXPECT_EQ(result.cost, 240);
  EXPECT_NEAR(result.overhead_bound, result.overhead, 1e-8);
}

TEST(Plan, MatchesGriewankOnADeepChain) {
  // With 1000 links and 10 snapshots, the optimum advances 4 * 1000 - C(14, 11) = 3636 times. The
  // last forward op and the backward pass add 1001.
  EXPECT_LE(plan(chain_graph(1000), room_for(12)).cost, 3636 + 1001);
}

TEST(Plan, FindsTheOptimumOfAShortChainAtEveryBudget) {
  const Graph graph = chain_graph(8);
  for (int activations = 3; activations < 9; ++activations) {
    EXPECT_EQ(plan(graph, room_for(activations)).cost,
              optimal_cost(graph, room_for(activations).bytes, true));
  }
}

TEST(Plan, UpdatesEachWeightEarlyAtNoCost) {
  const int layers = 200;
  const Graph graph = updated_chain_graph(layers);
  const Bytes budget = resident_bytes(graph) + Bytes{1000} * (layers + 4);
  const Plan result = plan(graph, {.bytes = budget});
  EXPECT_GE(result.plain_peak_bytes, resident_bytes(graph) + Bytes{2000} * layers);
  EXPECT_EQ(result.steps.size(), graph.ops.size());
}

TEST(Plan, RepeatsNoFreeOpWithoutNeed) {
  Graph graph = chain_graph(12);
  for (Op& op : graph.ops) op.cost = 0;
  EXPECT_EQ(plan(graph, room_for(11)).steps.size(), graph.ops.size() + 2);
}

TEST(Smallest, DependsOnStructureAloneAndAlwaysWorks) {
  for (int seed = 0; seed < 6; ++seed) {
    Graph graph = random_graph(20, seed);
    const Plan first = plan(graph, smallest);
    EXPECT_LE(first.peak_bytes, first.budget_bytes);
    for (Op& op : graph.ops) op.cost = std::pow(7, 5 - op.cost);
    const PlanOptions hurried{.time_limit = 1e-9, .threads = 1, .seed = 99};
    EXPECT_EQ(plan(graph, smallest, hurried).budget_bytes, first.budget_bytes);
    EXPECT_EQ(refusal(graph, {.bytes = 1}).smallest_budget(), first.budget_bytes);
    EXPECT_LE(plan(graph, {.bytes = first.budget_bytes}, hurried).peak_bytes, first.budget_bytes);
  }
}

TEST(Smallest, KeepsThePlanShort) {
  const Graph graph = chain_graph(300);
  const Plan result = plan(graph, smallest, {.time_limit = 1e-9});
  EXPECT_LE(result.steps.size(), 4 * graph.ops.size());
  EXPECT_LE(result.peak_bytes, room_for(8).bytes);
}

TEST(Refusal, SaysWhatSetsTheSmallestBudget) {
  const Graph graph = make_graph(
      {2048, 4096, 1024},
      {{.inputs = {0}, .outputs = {1}}, {.inputs = {1}, .outputs = {2}, .workspace = 512}});
  const BudgetError error = refusal(graph, {.bytes = 7679});
  EXPECT_EQ(error.smallest_budget(), 7680);
  EXPECT_TRUE(error.proven_impossible());
  for (const char* words :
       {"proven impossible", "7680 bytes (7.50 KiB, 100.0% of the plain peak)",
        "2.00 KiB is resident", "op 'op1'", "'t1' (4.00 KiB)", "workspace (512 B)", "'min'"}) {
    expect_error<BudgetError>([&] { throw BudgetError(error); }, words);
  }
}

TEST(Refusal, TellsProvenImpossibleFromNoneFound) {
  // A plan exists, but it is some twenty times as long as the plain step. Revolve would find it,
  // if the graph had a forward pass.
  Graph graph = chain_graph(80);
  for (Op& op : graph.ops) op.phase = Phase::backward;
  expect_error<BudgetError>([&] { plan(graph, room_for(3), {.time_limit = 1e-9}); }, "may exist");
  for (Op& op : graph.ops) op.recomputable = false;
  EXPECT_TRUE(refusal(graph, room_for(79)).proven_impossible());
}

TEST(Progress, ComesOnTheCallersThreadAndAnExceptionStopsPlanning) {
  struct Interrupt {};
  const std::thread::id caller = std::this_thread::get_id();
  const auto interrupt = [&](const Progress& progress) {
    EXPECT_EQ(std::this_thread::get_id(), caller);
    EXPECT_TRUE(progress.fraction >= 0 && progress.fraction <= 1);
    throw Interrupt{};
  };
  for (const Budget& budget : {room_for(10), smallest}) {
    EXPECT_THROW(plan(chain_graph(200), budget, {.on_progress = interrupt}), Interrupt);
  }
}

TEST(Sweep, NeverCostsMoreForALooserBudget) {
  // With no time to search, only the seed from the tighter budget keeps the curve in order.
  const std::vector<SweepPoint> curve = sweep(random_graph(30, 4), 8, {.time_limit = 1e-9});
  ASSERT_EQ(curve.size(), 8);
  double overhead = INFINITY;
  for (const SweepPoint& point : curve) {
    const Plan result = point.plan.value_or(Plan{.overhead = NAN});
    EXPECT_LE(result.overhead, overhead);
    EXPECT_LE(result.peak_bytes, point.budget_bytes);
    overhead = result.overhead;
  }
  EXPECT_EQ(overhead, 0);
}

}  // namespace
}  // namespace remate
