// Windows of steps that may run side by side.
#include "schedule/windows.hpp"

#include <gtest/gtest.h>

#include <numeric>

#include "graphs.hpp"

namespace remate {
namespace {

// As if every op of the window ran at once, and nothing were freed before its end.
Bytes most_held(const Graph& graph, const Plan& plan, Step first, Step end) {
  const Simulation simulation = simulate(graph, plan.steps);
  Bytes bytes = simulation.resident_bytes;
  for (const Copy& copy : simulation.copies) {
    if (copy.first < end && copy.last >= first) bytes += graph.tensors[copy.tensor].bytes;
  }
  for (Step step = first; step < end; ++step) bytes += graph.ops[plan.steps[step]].workspace;
  return bytes;
}

TEST(Windows, HoldNoMoreThanThePlansPeakInAnyOrder) {
  int shared = 0;
  for (std::uint64_t seed = 0; seed < 20; ++seed) {
    const Graph graph = random_graph(30, seed);
    for (const char* budget : {"100%", "min"}) {
      const Plan planned = plan(graph, parse_budget(budget), {.time_limit = 0.05});
      std::vector<Step> starts = window_starts(graph, planned.steps);
      ASSERT_EQ(starts.front(), 0);
      starts.push_back(std::ssize(planned.steps));
      for (std::size_t at = 1; at < starts.size(); ++at) {
        if (starts[at] - starts[at - 1] == 1) continue;
        ++shared;
        EXPECT_LE(most_held(graph, planned, starts[at - 1], starts[at]), planned.peak_bytes);
      }
    }
  }
  EXPECT_GT(shared, 20);
}

TEST(Windows, AnOpWithAnEffectRunsAlone) {
  Graph graph = chain_graph(20);
  std::vector<OpId> steps(graph.ops.size());
  std::iota(steps.begin(), steps.end(), 0);
  ASSERT_GT(window_starts(graph, steps).at(1), 4);
  graph.ops[2].recomputable = false;
  const std::vector<Step> starts = window_starts(graph, steps);
  EXPECT_EQ(std::vector(starts.begin(), starts.begin() + 3), (std::vector<Step>{0, 2, 3}));
}

}  // namespace
}  // namespace remate
