// The memory model, on peaks worked out by hand, and each rule that a plan can break.
#include "schedule/simulate.hpp"

#include <gtest/gtest.h>

#include "expect_error.hpp"
#include "graphs.hpp"
#include "remate/plan.hpp"

namespace remate {
namespace {

using Memory = std::vector<Bytes>;

Memory memory(const Graph& graph, const std::vector<OpId>& steps) {
  return simulate(graph, steps).memory;
}

void expect_invalid(const Graph& graph, const std::vector<OpId>& steps, const char* words) {
  expect_error<InvalidPlan>([&] { simulate(graph, steps); }, words);
}

// t0 is resident. op0 makes t1, which op1 and op3 read.
Graph diamond() {
  return make_graph({1, 10, 100, 1000, 2},
                    {{.cost = 1, .inputs = {0}, .outputs = {1}},
                     {.cost = 2, .inputs = {1}, .outputs = {2}},
                     {.cost = 4, .inputs = {2, 2}, .outputs = {3}},
                     {.cost = 8, .inputs = {1, 3}, .outputs = {4}}},
                    {4});
}

// Three ops that read the resident t0 and nothing else.
Graph independent_ops() {
  return make_graph({1}, {{.inputs = {0}}, {.inputs = {0}}, {.inputs = {0}}});
}

TEST(Simulate, HoldsACopyUntilItsLastRead) {
  const Simulation plain = simulate(diamond(), std::vector{0, 1, 2, 3});
  EXPECT_EQ(plain.memory, (Memory{11, 111, 1111, 1013}));
  EXPECT_EQ(plain.peak_step, 2);
  EXPECT_EQ(plain.cost, 15);
  const Simulation repeated = simulate(diamond(), std::vector{0, 1, 2, 0, 3});
  EXPECT_EQ(repeated.memory, (Memory{11, 111, 1101, 1011, 1013}));
  EXPECT_EQ(repeated.peak_bytes, 1101);
  EXPECT_EQ(repeated.cost, 16);
}

TEST(Simulate, HoldsOnlyAGraphOutputsLastCopyToTheEnd) {
  Graph graph = diamond();
  graph.outputs = {2};
  EXPECT_EQ(memory(graph, {0, 1, 2, 3}), (Memory{11, 111, 1111, 1113}));
  EXPECT_EQ(memory(graph, {0, 1, 2, 3, 1}), (Memory{11, 111, 1111, 1013, 111}));
}

TEST(Simulate, CountsWorkspaceAndUnreadOutputsForOneStep) {
  const Graph graph = make_graph({10, 100}, {{.outputs = {0, 1}, .workspace = 5}, {.inputs = {0}}});
  EXPECT_EQ(memory(graph, {0, 1}), (Memory{115, 10}));
}

TEST(Simulate, ReusesOnlyAtACopysLastRead) {
  Graph graph = diamond();
  graph.ops[0].reuses = {{1, 0}};  // resident, so never
  graph.ops[1].reuses = {{2, 1}};
  EXPECT_EQ(memory(graph, {0, 1, 2, 3}), (Memory{11, 111, 1111, 1013}));
  EXPECT_EQ(memory(graph, {0, 1, 2, 0, 3}), (Memory{11, 101, 1101, 1011, 1013}));
  graph.ops[3].reuses = {{4, 3}};
  EXPECT_EQ(memory(graph, {0, 1, 2, 3}).back(), 1011);
  graph.outputs = {3};
  EXPECT_EQ(memory(graph, {0, 1, 2, 3}).back(), 1013);
}

TEST(Simulate, RefusesMissingOpsAndTensors) {
  expect_invalid(diamond(), {0, 1, 2}, "'op3' never runs");
  expect_invalid(diamond(), {0, 1, 2, 3, 4}, "out of range");
  expect_invalid(diamond(), {0, 2, 1, 3}, "reads tensor 't2' before it exists");
}

TEST(Simulate, RefusesToRepeatAnOpThatRunsOnce) {
  for (const Op& op : {Op{.recomputable = false}, Op{.barrier = true}, Op{.overwrites = {0}}}) {
    expect_invalid(make_graph({1}, {op}), {0, 0}, "only once");
  }
}

TEST(Simulate, OrdersFirstRunsByAfter) {
  Graph graph = independent_ops();
  graph.ops[2].after = {1};
  expect_invalid(graph, {0, 2, 1, 2}, "must come after");
  EXPECT_EQ(memory(graph, {1, 2, 1, 0}).size(), 4);
}

TEST(Simulate, LetsOnlyRepeatsCrossABarrier) {
  Graph graph = independent_ops();
  graph.ops[1].barrier = true;
  expect_invalid(graph, {1, 0, 2}, "barrier");
  expect_invalid(graph, {0, 2, 1, 2}, "barrier");
  EXPECT_EQ(memory(graph, {0, 1, 2, 0}).size(), 4);
}

TEST(Simulate, KeepsReadersOnTheirSideOfAnOverwrite) {
  Graph graph = independent_ops();
  graph.ops[1].overwrites = {0};
  expect_invalid(graph, {0, 1, 2, 0}, "reads what it overwrites");
  expect_invalid(graph, {0, 2, 1, 2}, "writes what it reads");
  EXPECT_EQ(memory(graph, {0, 0, 1, 2, 2}).size(), 5);
}

TEST(Verify, FillsInTheFigures) {
  const Plan checked = verify(diamond(), {.steps = {0, 1, 2, 0, 3}, .budget_bytes = 1101});
  EXPECT_EQ(checked.peak_bytes, 1101);
  EXPECT_EQ(checked.plain_peak_bytes, 1111);
  EXPECT_EQ(checked.resident_bytes, 1);
  EXPECT_NEAR(checked.overhead, 1.0 / 15, 1e-15);
  EXPECT_EQ(checked.graph_fingerprint, fingerprint(diamond()));
}

TEST(Verify, RefusesAFalseClaim) {
  const std::vector<OpId> steps{0, 1, 2, 3};
  expect_error<InvalidPlan>([&] { verify(diamond(), {steps, 1110}); }, "over its budget");
  expect_error<InvalidPlan>([&] { verify(diamond(), {steps, 0, 1110}); }, "over its stated peak");
  const Plan foreign{.steps = steps, .graph_fingerprint = fingerprint(chain_graph(2))};
  expect_error<InputError>([&] { verify(diamond(), foreign); }, "another graph");
}

}  // namespace
}  // namespace remate
