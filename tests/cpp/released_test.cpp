// Files that users have stored. The fixtures never change, and every release opens them whole.
#include <gtest/gtest.h>

#include "remate/plan.hpp"

namespace remate {
namespace {

std::filesystem::path released(const char* name) {
  return std::filesystem::path(REMATE_RELEASED_FILES) / name;
}

TEST(Released, AGraphOfVersion1OpensWhole) {
  Graph expected{.name = "every key", .cost_unit = CostUnit::seconds, .outputs = {5}};
  expected.tensors = {{"input", 1000},    {"weight", 100},         {"hidden", 4000},
                      {"mask", 500},      {"активация", 4000},     {"loss", 4},
                      {"gradient", 4000}, {"weight gradient", 100}};
  expected.ops = {{"dense", 0.5, {0, 1}, {2}, "MatMul", "block/dense", Phase::forward, 64},
                  {"draw", 0.125, {}, {3}, "", "", Phase::forward, 0, false, {0}},
                  {.name = "dropout",
                   .cost = 0.125,
                   .inputs = {2, 3},
                   .outputs = {4},
                   .phase = Phase::forward,
                   .reuses = {{4, 2}}},
                  {.name = "loss", .cost = 0.25, .inputs = {4}, .outputs = {5, 6}, .barrier = true},
                  {"dense backward", 0.75, {6, 2, 3, 0}, {7}, "", "", Phase::backward},
                  {.name = "update",
                   .cost = 0.25,
                   .inputs = {7, 1},
                   .phase = Phase::update,
                   .overwrites = {1}}};
  EXPECT_EQ(load_graph(released("graph-v1.json")), expected);
}

TEST(Released, APlanOfVersion1OpensWholeAndStillFitsItsGraph) {
  const Plan expected{.steps = {0, 1, 2, 3, 0, 4, 5},
                      .budget_bytes = 10000,
                      .peak_bytes = 9704,
                      .cost = 2.5,
                      .overhead = 0.25,
                      .overhead_bound = 0.225249999971875,
                      .solver = "milp",
                      .graph_fingerprint = "492a8b925a7ce99b",
                      .resident_bytes = 1100,
                      .plain_peak_bytes = 13604,
                      .gap = 0};
  EXPECT_EQ(load_plan(released("plan-v1.json")), expected);
  EXPECT_EQ(verify(load_graph(released("graph-v1.json")), expected), expected);
}

}  // namespace
}  // namespace remate
