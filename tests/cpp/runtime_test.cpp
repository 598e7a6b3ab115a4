// Allocator events, free memory, and one budget over several graphs.
#include <gtest/gtest.h>
#include <unistd.h>

#include <fstream>
#include <utility>

#include "capture/builder.hpp"
#include "expect_error.hpp"
#include "runtime/allocations.hpp"
#include "runtime/host_memory.hpp"
#include "runtime/step_planner.hpp"

namespace remate {
namespace {

TEST(Allocations, ReleasesAreMatchedByAddress) {
  const std::vector<AllocatorEvent> events{{1, 100}, {2, 50}, {1, 0}, {3, 70}, {9, 0}, {2, -50}};
  EXPECT_EQ(replay_allocations(events).peak_bytes, 150);
  EXPECT_EQ(replay_allocations(events).kept_bytes, 70);
}

TEST(Allocations, ReleasingAnOlderBlockLowersTheLevel) {
  const std::vector<AllocatorEvent> events{{9, -80}, {1, 100}};
  EXPECT_EQ(replay_allocations(events).peak_bytes, 20);
  EXPECT_EQ(replay_allocations(events).kept_bytes, 100);
}

TEST(Allocations, AGraphCountsTheLargestBlockThatCudaMayGive) {
  GraphBuilder builder(Rounding::cuda);
  const ValueId input = builder.add_resident("x", {.bytes = 4});
  const std::vector<ValueId> made = builder.add_node(
      {.name = "f", .inputs = {input}, .outputs = {{.bytes = (1 << 20) + 1}}, .workspace = 513});
  const Graph graph = builder.build("rounded", made).graph;
  EXPECT_EQ(plan(graph, parse_budget("100%")).peak_bytes, 512 + (2 << 20) + 512 + 1024);
}

TEST(HostMemory, TheTightestLimitCounts) {
  namespace fs = std::filesystem;
  const fs::path root = fs::path(testing::TempDir()) / ("remate-" + std::to_string(getpid()));
  const auto put = [&](const char* file, const char* text) {
    fs::create_directories((root / file).parent_path());
    std::ofstream(root / file) << text;
  };
  expect_error<Error>([&] { free_host_bytes(root); }, "give the budget in bytes");
  put("proc/meminfo", "MemTotal: 900 kB\nMemAvailable:   100 kB\n");
  EXPECT_EQ(free_host_bytes(root), 102400);

  put("proc/self/cgroup", "4:cpu:/other\n3:memory:/old\n0::/pod/job\n");
  put("sys/fs/cgroup/pod/job/memory.max", "max\n");
  put("sys/fs/cgroup/pod/memory.max", "90000\n");
  put("sys/fs/cgroup/pod/memory.current", "30000\n");
  put("sys/fs/cgroup/pod/memory.stat", "anon 5\ninactive_file 10000\n");
  EXPECT_EQ(free_host_bytes(root), 70000);
  put("sys/fs/cgroup/pod/memory.stat", "inactive_file 10000\nactive_file 5000\n");
  EXPECT_EQ(free_host_bytes(root), 75000);
  put("sys/fs/cgroup/pod/memory.high", "80000\n");
  EXPECT_EQ(free_host_bytes(root), 65000);
  put("sys/fs/cgroup/memory/old/memory.limit_in_bytes", "60000\n");
  EXPECT_EQ(free_host_bytes(root), 60000);

  put("proc/self/limits", "Max data size  unlimited  unlimited\nMax address space  50000  50000\n");
  put("proc/self/status", "VmSize:\t 10 kB\n");
  EXPECT_EQ(free_host_bytes(root), 50000 - 10240);
  fs::remove_all(root);
}

// One op, so its only plan peaks at `bytes`.
Graph graph_of(Bytes bytes) {
  return {.tensors = {{"y", bytes}}, .ops = {{.name = "f", .cost = 1, .outputs = {0}}}};
}

std::vector<Bytes> budgets_for(const char* budget, const std::vector<Bytes>& sizes) {
  StepPlanner planner(parse_budget(budget));
  std::vector<Bytes> budgets;
  Bytes usable = 1000;
  for (const Bytes size : sizes) {
    const auto shrinking = [&] { return std::exchange(usable, 1); };
    budgets.push_back(planner.plan(graph_of(size), shrinking, {}).budget_bytes);
  }
  return budgets;
}

TEST(StepPlanner, OnlyALargerGraphRaisesARelativeBudget) {
  EXPECT_EQ(budgets_for("min", {100, 40, 300}), (std::vector<Bytes>{100, 100, 300}));
  EXPECT_EQ(budgets_for("200%", {100, 40, 300}), (std::vector<Bytes>{200, 200, 600}));
}

TEST(StepPlanner, BytesAndAutoNeverGrow) {
  EXPECT_EQ(budgets_for("auto", {100, 300}), (std::vector<Bytes>{850, 850}));
  EXPECT_THROW(budgets_for("auto", {100, 900}), BudgetError);
  EXPECT_THROW(budgets_for("200B", {100, 300}), BudgetError);
}

}  // namespace
}  // namespace remate
