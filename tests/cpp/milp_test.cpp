// The integer programs, against exhaustive search.
#include <gtest/gtest.h>
#include <unistd.h>

#include <cmath>
#include <csignal>

#include "exhaustive.hpp"
#include "expect_error.hpp"
#include "graph/structure.hpp"
#include "graphs.hpp"
#include "milp/child.hpp"
#include "milp/formulation.hpp"
#include "milp/highs.hpp"
#include "remate/plan.hpp"
#include "schedule/simulate.hpp"
#include "search/random.hpp"

namespace remate {
namespace {

class Highs : public testing::Test {
  void SetUp() override {
    if (REMATE_HAS_HIGHS) return;
    expect_error<InputError>([] { plan(chain_graph(3), {.bytes = 1}, {.solver = "milp"}); },
                             "built without HiGHS");
    GTEST_SKIP() << "this build has no HiGHS";
  }
};

// The cheapest staged schedule within each budget, from every matrix of repeats.
double best_in_stages(const Graph& graph, Bytes budget) {
  const int count = static_cast<int>(graph.ops.size());
  double best = INFINITY;
  for (unsigned choice = 0; choice < 1U << (count * (count - 1) / 2); ++choice) {
    Steps steps;
    bool is_allowed = true;
    for (OpId stage = 0, bit = 0; stage < count; steps.push_back(stage++)) {
      for (OpId op = 0; op < stage; ++op) {
        if ((choice >> bit++ & 1) == 0) continue;
        steps.push_back(op);
        is_allowed = is_allowed && !graph.ops[op].runs_once();
      }
    }
    try {
      const Simulation result = is_allowed ? simulate(graph, steps) : Simulation{.cost = INFINITY};
      if (result.peak_bytes <= budget) best = std::min(best, result.cost);
    } catch (const InvalidPlan&) {
      continue;  // it repeats a reader after the write
    }
  }
  return best;
}

Steps random_stages(const Stages& stages, std::uint64_t seed) {
  Random random(seed);
  Matrix repeats(stages.count());
  for (std::vector<bool>& row : repeats) {
    for (OpId op = 0; op < stages.count(); ++op) row.push_back(random.chance(0.4));
  }
  return stages.schedule(repeats);
}

bool satisfies(const IntegerProgram& program, const std::vector<double>& columns) {
  for (int column = 0; column < program.column_count(); ++column) {
    const double value = columns[column];
    if (value < program.lower[column] || value > program.upper[column]) return false;
  }
  for (int row = 0; row < program.row_count(); ++row) {
    double sum = 0;
    for (int at = program.row_starts[row]; at < program.row_starts[row + 1]; ++at) {
      sum += program.terms[at].factor * columns[program.terms[at].column];
    }
    if (sum < program.row_lower[row] || sum > program.row_upper[row]) return false;
  }
  return true;
}

TEST(Formulation, CountsMemoryAsTheSimulatorDoes) {
  for (int seed = 0; seed < 300; ++seed) {
    const Graph graph = random_graph(12, seed);
    const Problem problem = make_problem(graph);
    const Steps steps = random_stages(Stages(problem), seed);
    const Bytes peak = simulate(graph, steps).peak_bytes;
    for (const Bytes budget : {peak, peak - 1}) {
      const Formulation formulation(problem, budget);
      const std::vector<double> columns = formulation.columns_of(steps);
      EXPECT_EQ(satisfies(formulation.program(), columns), budget == peak) << seed;
      EXPECT_EQ(formulation.schedule_of(columns), steps) << seed;
    }
  }
}

TEST_F(Highs, ProgramHasTheBestStagedPlanAsItsOptimum) {
  int with_repeats = 0;
  for (int seed = 0; with_repeats < 12; ++seed) {
    ASSERT_LT(seed, 2000);
    const Graph graph = random_graph(5, seed);
    const Problem problem = make_problem(graph);
    const Simulation plain = simulate(graph, plain_steps(graph));
    const Bytes budget = plain.peak_bytes - 1;
    if (budget < largest_op_memory(problem)) continue;
    const Formulation formulation(problem, budget);
    double cost = INFINITY;
    const auto replay = [&](std::span<const double> columns) {
      cost =
          verify(graph, {.steps = formulation.schedule_of(columns), .budget_bytes = budget}).cost;
    };
    solve(formulation.program(), {.on_solution = replay, .should_stop = [] { return false; }});
    EXPECT_EQ(cost, best_in_stages(graph, budget)) << seed;
    with_repeats += std::isfinite(cost) ? 1 : 0;
  }
}

TEST_F(Highs, MilpProvesTheOptimumOfAChain) {
  const Graph graph = chain_graph(6);
  for (const Bytes budget : {4000, 5000, 6500, 8000}) {
    const Plan result = plan(graph, {.bytes = budget}, {.solver = "milp"});
    EXPECT_EQ(result.cost, optimal_cost(graph, budget, true));
    EXPECT_EQ(result.gap, 0);
  }
}

TEST_F(Highs, MilpIsNeverOneByteOver) {
  Graph graph = chain_graph(5);
  for (Tensor& tensor : graph.tensors) tensor.bytes = Bytes{1} << 40;
  graph.tensors.back().bytes += 1;  // so that no common factor makes the sizes small
  const Bytes budget = (Bytes{6} << 40) - 1;
  EXPECT_EQ(plan(graph, {.bytes = budget}, {.solver = "milp"}).cost,
            optimal_cost(graph, budget, true));
}

TEST_F(Highs, MilpOutOfTimeGivesItsStartAndTheGap) {
  const Plan result = plan(chain_graph(30), {.bytes = 6000}, {.solver = "milp", .time_limit = 0.3});
  EXPECT_LE(result.cost, plan(chain_graph(30), {.bytes = 6000}, {.solver = "revolve"}).cost);
  EXPECT_GT(result.gap, 0.01);
  EXPECT_LT(result.gap, 1);
}

TEST_F(Highs, ALargeGraphIsRefused) {
  for (const char* solver : {"milp", "lp-rounding"}) {
    expect_error<InputError>([&] { plan(chain_graph(500), {.bytes = 9000}, {.solver = solver}); },
                             "it has 1000 ops and the limit is 400; use solver 'auto'");
  }
}

TEST_F(Highs, RoundingFitsInEachOfItsWays) {
  const Graph graph = chain_graph(10);
  const Budget budget{.bytes = 9000};
  const double swept = plan(graph, budget, {.solver = "lp-rounding"}).cost;
  EXPECT_EQ(swept, 23);  // the optimum: one run for each activation that does not fit
  EXPECT_GE(plan(graph, budget, {.solver = "lp-rounding", .threshold = 0.5}).cost, swept);
  const PlanOptions at_random{.solver = "lp-rounding", .seed = 3, .random_rounding = true};
  EXPECT_EQ(plan(graph, budget, at_random), plan(graph, budget, at_random));
}

TEST_F(Highs, EachProgramReachesTheSmallestBudgetThatItStates) {
  for (const char* solver : {"milp", "lp-rounding"}) {
    for (const Graph& graph : {chain_graph(5), random_graph(10, 1), random_graph(10, 2)}) {
      const Plan smallest = plan(graph, parse_budget("min"), {.solver = solver});
      const Budget budget{.bytes = smallest.budget_bytes};
      EXPECT_EQ(plan(graph, budget, {.solver = solver}).cost, smallest.cost);
      expect_error<BudgetError>([&] { plan(graph, {.bytes = 1}, {.solver = solver}); },
                                "found is " + std::to_string(budget.bytes));
    }
  }
}

TEST_F(Highs, TheProvenBoundIsTighterAndNeverAboveTheOptimum) {
  int tighter = 0;
  for (int seed = 0; tighter < 25; ++seed) {
    ASSERT_LT(seed, 3000);
    const Graph graph = random_graph(9, seed);
    const Simulation plain = simulate(graph, plain_steps(graph));
    const Budget budget{.bytes = plain.peak_bytes - 1 - Bytes{10} * (seed % 3)};
    if (budget.bytes < largest_op_memory(make_problem(graph))) continue;
    const std::optional<double> optimum = optimal_cost(graph, budget.bytes, false);
    if (!optimum || optimal_cost(graph, budget.bytes, true) != optimum) continue;
    const Plan proven = plan(graph, budget, {.prove = true});
    const double by_cut = plan(graph, budget).overhead_bound;
    EXPECT_LE(proven.overhead_bound, *optimum / plain.cost - 1) << seed;
    EXPECT_GE(proven.overhead_bound, by_cut) << seed;
    tighter += proven.overhead_bound > by_cut + 1e-3 ? 1 : 0;
  }
}

TEST(Child, SendsMessagesOfAnySize) {
  const std::vector<std::vector<double>> sent{{}, {1.5}, std::vector(50'000, 2.0)};
  std::vector<std::vector<double>> received;
  EXPECT_TRUE(run_in_child(
      [&](const Send& send) {
        for (const std::vector<double>& message : sent) send(message);
      },
      [&](std::span<const double> message) {
        received.emplace_back(message.begin(), message.end());
      },
      [] { return false; }));
  EXPECT_EQ(received, sent);
}

TEST(Child, IsEndedWhenItWillNotStop) {
  pid_t child = 0;
  EXPECT_FALSE(run_in_child(
      [](const Send& send) {
        send(std::vector{static_cast<double>(getpid())});
        while (true) pause();
      },
      [&](std::span<const double> message) { child = static_cast<pid_t>(message[0]); },
      [&] { return child != 0; }));
  EXPECT_EQ(kill(child, 0), -1);  // signal 0 only asks whether it exists
}

TEST(Child, ThatDiesIsAnError) {
  expect_error<Error>([] { run_in_child([](const Send&) { _exit(3); }, {}, [] { return false; }); },
                      "HiGHS failed");
}

}  // namespace
}  // namespace remate
