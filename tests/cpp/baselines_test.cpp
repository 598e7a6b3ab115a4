// The classic rules, on graphs whose schedules are known.
#include <gtest/gtest.h>

#include <algorithm>

#include "baselines/forward.hpp"
#include "expect_error.hpp"
#include "graph/structure.hpp"
#include "graphs.hpp"
#include "remate/plan.hpp"

namespace remate {
namespace {

constexpr Budget no_budget{.kind = Budget::Kind::none};
constexpr Budget least{.kind = Budget::Kind::smallest};

std::vector<PlanOptions> every_rule() {
  std::vector<PlanOptions> rules{{.solver = "keep", .keep = {"op1"}}};
  for (const char* name : {"revolve", "keep-all", "keep-none", "speed", "memory"}) {
    rules.push_back({.solver = name});
  }
  for (const char* name : {"chen-sqrt", "chen-greedy"}) {
    rules.push_back({.solver = name, .candidates = Candidates::articulation});
    rules.push_back({.solver = name, .candidates = Candidates::linear});
  }
  return rules;
}

// The forward ops of a chain that run only once.
std::vector<OpId> kept_in(const Plan& plan, int layers) {
  std::vector<OpId> kept;
  for (OpId op = 0; op < layers; ++op) {
    if (std::ranges::count(plan.steps, op) == 1) kept.push_back(op);
  }
  return kept;
}

Graph with_forward_pass(Graph graph, OpId end) {
  for (OpId op = 0; op < std::ssize(graph.ops); ++op) {
    graph.ops[op].phase = op < end ? Phase::forward : Phase::backward;
  }
  return graph;
}

TEST(Forward, EndsWhereThePhasesSayOrElseAtTheLoss) {
  const Graph graph = updated_chain_graph(10);  // its peak is at the end of the backward pass
  EXPECT_EQ(find_forward(graph, make_problem(graph)).end, 10);
  EXPECT_EQ(find_forward(with_forward_pass(graph, 4), make_problem(graph)).end, 4);
}

TEST(Forward, ArticulationPointsAreBypassedByNoResidual) {
  // op0 is a mask for ops 2 and 5, ops 1 to 4 are a residual block, and op 6 is a dead end.
  const Graph graph =
      with_forward_pass(make_graph({1, 9, 9, 9, 9, 9, 1, 9}, {{.outputs = {0}},
                                                              {.outputs = {1}},
                                                              {.inputs = {1, 0}, .outputs = {2}},
                                                              {.inputs = {2}, .outputs = {3}},
                                                              {.inputs = {3, 1}, .outputs = {4}},
                                                              {.inputs = {4, 0}, .outputs = {5}},
                                                              {.inputs = {2}, .outputs = {6}},
                                                              {.inputs = {5}, .outputs = {7}},
                                                              {.inputs = {7}}}),
                        8);
  const Problem problem = make_problem(graph);
  const Forward forward = find_forward(graph, problem);
  EXPECT_EQ(forward.articulation, (Cuts{1, 4, 5}));
  EXPECT_EQ(forward.linear, (Cuts{0, 1, 2, 3, 4, 5}));
  EXPECT_EQ(kept_at(problem, forward, {2}),
            (std::vector{true, true, true, false, false, false, false, false}));
}

TEST(Chen, KeepsEverySquareRootThAndRebuildsEachSegmentOnce) {
  const Plan result = plan(chain_graph(16), no_budget, {.solver = "chen-sqrt"});
  EXPECT_EQ(kept_in(result, 16), (std::vector{3, 7, 11, 12, 13, 14, 15}));
  EXPECT_EQ(result.cost, 32 + 9);
  // The input, three checkpoints, a segment of four and a gradient.
  EXPECT_EQ(result.peak_bytes, 9000);
  EXPECT_EQ(result.budget_bytes, 9000);
  EXPECT_NEAR(result.overhead_bound, 9.0 / 32, 1e-8);
  EXPECT_EQ(plan(chain_graph(16), parse_budget("100%"), {.solver = "chen-sqrt"}).steps,
            result.steps);
}

TEST(Chen, GreedyKeepsOneWhenTheBytesPassTheSegmentSize) {
  Graph graph = chain_graph(10);
  graph.tensors[4].bytes = 3000;
  const Plan result = plan(graph, no_budget, {.solver = "chen-greedy", .segment_bytes = 2000});
  EXPECT_EQ(kept_in(result, 10), (std::vector{2, 3, 6, 7, 8, 9}));
}

TEST(Chen, GreedySweepsForTheCheapestThatFits) {
  const Graph graph = chain_graph(100);
  const Plan tight = plan(graph, no_budget, {.solver = "chen-greedy"});
  EXPECT_LE(tight.peak_bytes, 21'000);
  const Plan loose = plan(graph, {.bytes = 53'000}, {.solver = "chen-greedy"});
  EXPECT_EQ(loose.cost, 200 + 49);  // every other one
}

TEST(Revolve, TakesGriewanksNumberOfSteps) {
  const auto choose = [](int total, int taken) {
    double ways = 1;
    for (int at = 1; at <= taken; ++at) ways = ways * (total - taken + at) / at;
    return ways;
  };
  for (const int layers : {2, 3, 7, 10, 16, 57, 300}) {
    for (const int snapshots : {1, 2, 3, 5, 10, 40}) {
      int sweeps = 0;
      while (choose(snapshots + sweeps, snapshots) < layers) ++sweeps;
      const double advances = sweeps * layers - choose(snapshots + sweeps, snapshots + 1);
      const Budget budget{.bytes = Bytes{1000} * (snapshots + 3)};
      EXPECT_EQ(plan(chain_graph(layers), budget, {.solver = "revolve"}).cost,
                advances + 1 + layers)
          << layers << " layers, " << snapshots << " snapshots";
      const PlanOptions counted{.solver = "revolve", .snapshots = snapshots};
      EXPECT_EQ(plan(chain_graph(layers), no_budget, counted).cost, advances + 1 + layers);
    }
  }
  EXPECT_EQ(plan(chain_graph(64), no_budget, {.solver = "revolve"}).peak_bytes, 1000 * (6 + 3));
}

TEST(KeepSets, AllAndNone) {
  const Graph graph = chain_graph(10);
  EXPECT_EQ(plan(graph, no_budget, {.solver = "keep-all"}).steps, plain_steps(graph));
  const Plan none = plan(graph, no_budget, {.solver = "keep-none"});
  EXPECT_EQ(none.peak_bytes, 4000);
  EXPECT_EQ(none.cost, 20 + 8 * 9 / 2);
  expect_error<InputError>([] { plan(chain_graph(5000), no_budget, {.solver = "keep-none"}); },
                           "would repeat ops more than");
}

TEST(KeepSets, SpeedKeepsProducts) {
  Graph graph = chain_graph(8);
  const std::vector kinds{"Relu",    "Conv2D",     "ConvertToTensor", "aten.upsample_bilinear2d",
                          "aten.mm", "aten.addmm", "aten.gelu",       "BatchMatMulV2"};
  for (OpId op = 0; op < 8; ++op) graph.ops[op].kind = kinds[op];
  graph = with_forward_pass(graph, 8);
  EXPECT_EQ(kept_in(plan(graph, no_budget, {.solver = "speed"}), 8), (std::vector{1, 4, 5, 7}));
}

TEST(KeepSets, MemoryIgnoresTinyBottlenecks) {
  Graph graph = chain_graph(16);
  EXPECT_EQ(kept_in(plan(graph, no_budget, {.solver = "memory"}), 12), (std::vector{3, 7, 11}));
  graph.tensors[4].bytes = 4;
  EXPECT_EQ(kept_in(plan(graph, no_budget, {.solver = "memory"}), 12), (std::vector{4, 8}));
}

TEST(KeepSets, AListNamesTensorsOrOps) {
  Graph graph = chain_graph(8);
  graph.ops[5].name = "block_2/Conv2D";
  const auto keep = [&](std::vector<std::string> names) {
    return plan(graph, no_budget, {.solver = "keep", .keep = std::move(names)});
  };
  EXPECT_EQ(kept_in(keep({"t2", "block_2/Conv2D"}), 8), (std::vector{1, 5, 6, 7}));
  expect_error<InputError>(
      [&] {
        keep({"t2", "block2/conv"});
      },
      "'block2/conv': no tensor or op has that name; did you mean "
      "'block_2/Conv2D'?");
  expect_error<InputError>([&] { keep({"xyzzy"}); }, "or a similar one");
}

// `plan` replays each schedule, and throws if it breaks a rule of the graph.
TEST(Rules, ObeyEveryKeyAndReachTheSmallestBudgetThatTheyState) {
  int with_repeats = 0;
  for (int seed = 0; seed < 60; ++seed) {
    Graph graph = random_graph(4 + seed / 2, seed);
    if (seed % 3 != 0) graph = with_forward_pass(graph, 2 + seed / 4);
    for (const PlanOptions& rule : every_rule()) {
      with_repeats += plan(graph, no_budget, rule).steps.size() > graph.ops.size() ? 1 : 0;
      const Plan smallest = plan(graph, least, rule);
      EXPECT_EQ(smallest.peak_bytes, smallest.budget_bytes);
      EXPECT_LE(smallest.overhead_bound, smallest.overhead + 1e-12);
      expect_error<BudgetError>([&] { plan(graph, {.bytes = smallest.peak_bytes - 1}, rule); },
                                "found is " + std::to_string(smallest.peak_bytes));
    }
  }
  EXPECT_GT(with_repeats, 200);
}

TEST(Rules, NeverBeatTheDefaultPlanner) {
  // Some of these schedules are far longer than the search would make one.
  for (const Graph& graph : {chain_graph(40), with_forward_pass(random_graph(12, 5), 6)}) {
    for (const char* name : {"chen-sqrt", "revolve", "keep-none"}) {
      const Plan ruled = plan(graph, least, {.solver = name});
      EXPECT_LE(plan(graph, {.bytes = ruled.peak_bytes}).cost, ruled.cost) << name;
    }
  }
}

TEST(Rules, ARefusalNamesTheSolverAndPointsToTheDefault) {
  for (const char* words : {"solver 'chen-sqrt' found no plan", "9000 bytes", "solver 'auto'"}) {
    expect_error<BudgetError>(
        [] { plan(chain_graph(16), {.bytes = 8000}, {.solver = "chen-sqrt"}); }, words);
  }
}

TEST(Options, AreCheckedAgainstTheSolver) {
  const auto refuses = [](const PlanOptions& options, const char* words) {
    expect_error<InputError>([&] { plan(chain_graph(3), no_budget, options); }, words);
  };
  refuses({}, "solver 'auto' needs a budget");
  refuses({.candidates = Candidates::linear}, "for solver 'chen-sqrt' or 'chen-greedy', not");
  refuses({.solver = "chen-sqrt", .segment_bytes = 5}, "for solver 'chen-greedy'");
  refuses({.solver = "revolve", .snapshots = 0}, "at least 1 snapshot");
  refuses({.solver = "chen-greedy", .segment_bytes = -5}, "cannot be negative");
  refuses({.keep = {"t1"}}, "for solver 'keep'");
  refuses({.solver = "keep"}, "needs the names");
  refuses({.threshold = 0.5}, "for solver 'lp-rounding'");
  refuses({.random_rounding = true}, "for solver 'lp-rounding'");
  refuses({.solver = "lp-rounding", .threshold = 1.5}, "at most 1");
  refuses({.solver = "lp-rounding", .threshold = 0.5, .random_rounding = true}, "not both");
}

}  // namespace
}  // namespace remate
