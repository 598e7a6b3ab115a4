// What spares a search: the cache on disk, and the orders of earlier graphs.
#include "runtime/cache.hpp"

#include <gtest/gtest.h>
#include <unistd.h>

#include <cstdlib>
#include <filesystem>
#include <fstream>
#include <thread>

#include "expect_error.hpp"
#include "graph/structure.hpp"
#include "graphs.hpp"
#include "runtime/step_planner.hpp"

namespace remate {
namespace {

namespace fs = std::filesystem;

void set_folder(const char* folder) {
  setenv("REMATE_CACHE_DIR", folder, 1);  // NOLINT(concurrency-mt-unsafe): no thread runs yet
}

class Cache : public testing::Test {
 protected:
  void SetUp() override { set_folder(folder_.c_str()); }

  void TearDown() override {
    set_folder("off");
    fs::remove_all(folder_);
  }

  fs::path only_entry() const { return fs::directory_iterator(folder_)->path(); }

  fs::path folder_ = fs::path(testing::TempDir()) / ("remate-cache-" + std::to_string(getpid()));
};

Graph chain_of(Bytes activation) {
  Graph graph = chain_graph(12);
  for (Tensor& tensor : graph.tensors) tensor.bytes = activation;
  return graph;
}

// How often a new run has to search.
int searches_for(const Graph& graph, const char* budget, Bytes usable = 0) {
  StepPlanner planner(parse_budget(budget));
  const Plan plan = planner.plan(graph, [=] { return usable; }, {});
  EXPECT_GT(plan.overhead, 0);
  EXPECT_LE(plan.peak_bytes, usable > 0 ? automatic_budget(usable) : plan.budget_bytes);
  return planner.searches();
}

TEST_F(Cache, ASecondRunDoesNotSearchUnlessSomethingDiffers) {
  for (const char* budget : {"8000", "9000", "50%", "min"}) {
    EXPECT_EQ(searches_for(chain_of(1000), budget), 1) << budget;
    EXPECT_EQ(searches_for(chain_of(1000), budget), 0) << budget;
  }
  Graph slower = chain_of(1000);
  slower.ops[3].cost *= 2;
  EXPECT_EQ(searches_for(slower, "8000"), 1);
  EXPECT_EQ(searches_for(chain_of(1001), "8000"), 1);
}

TEST_F(Cache, AutoTakesAPlanForAboutAsMuchMemory) {
  EXPECT_EQ(searches_for(chain_of(1000), "auto", 10'000), 1);
  EXPECT_EQ(searches_for(chain_of(1000), "auto", 10'300), 0);
  EXPECT_EQ(searches_for(chain_of(1000), "auto", 13'000), 1);
  EXPECT_EQ(searches_for(chain_of(1000), "auto", 8'000), 1);
}

TEST_F(Cache, ADamagedEntryIsReplaced) {
  searches_for(chain_of(1000), "8000");
  for (const char* damage : {"", "\x1f\x8b\x08", "0123456789abcdef\n{}"}) {
    std::ofstream(only_entry()) << damage;
    EXPECT_EQ(searches_for(chain_of(1000), "8000"), 1);
    EXPECT_EQ(searches_for(chain_of(1000), "8000"), 0);
  }
}

TEST_F(Cache, WritersOfOneKeyNeverShowAMixture) {
  const auto write_and_read = [](char letter) {
    for (int round = 0; round < 20; ++round) {
      write_cache("key", std::string(100'000, letter));
      const std::string value = read_cache("key").value_or("?");
      EXPECT_EQ(value, std::string(100'000, value.front()));
    }
  };
  const std::jthread other(write_and_read, 'a');
  write_and_read('b');
}

TEST_F(Cache, AFolderThatIsOffOrUnusableHoldsNothing) {
  for (const char* folder : {"off", "/dev/null/cache"}) {
    set_folder(folder);
    write_cache("key", "value");
    EXPECT_EQ(read_cache("key"), std::nullopt);
  }
}

TEST_F(Cache, ANewSizeIsSearchedOnlyIfNoEarlierOrderFits) {
  StepPlanner planner({.bytes = 8000});
  const Plan first = planner.plan(chain_of(1000), {}, {});
  const Plan smaller = planner.plan(chain_of(900), {}, {});
  EXPECT_EQ(smaller.steps, first.steps);
  EXPECT_EQ(smaller.peak_bytes, first.peak_bytes * 9 / 10);
  EXPECT_EQ(planner.plan(chain_of(100), {}, {}).overhead, 0);
  EXPECT_EQ(planner.searches(), 1);
  EXPECT_LE(planner.plan(chain_of(1300), {}, {}).peak_bytes, 8000);
  EXPECT_LE(planner.plan(chain_graph(9), {}, {}).peak_bytes, 8000);
  EXPECT_EQ(planner.searches(), 3);
}

TEST_F(Cache, TheCheapestThatFitsIsChosen) {
  const Graph graph = chain_of(1000);
  const std::vector orders{plan(graph, {.bytes = 5000}).steps, plain_steps(graph),
                           plan(graph, {.bytes = 8000}).steps};
  EXPECT_EQ(StepPlanner({.bytes = 9000}).choose(graph, {}, orders).steps, orders[2]);
  EXPECT_EQ(StepPlanner(parse_budget("min")).choose(graph, {}, orders).steps, orders[0]);
  expect_error<BudgetError>([&] { StepPlanner({.bytes = 4500}).choose(graph, {}, orders); },
                            "5000");
}

}  // namespace
}  // namespace remate
