// Moves in the memory model, in files and in plans, and the file that holds what has moved.
#include <gtest/gtest.h>

#include <algorithm>

#include "expect_error.hpp"
#include "graph/formats.hpp"
#include "graph/structure.hpp"
#include "graphs.hpp"
#include "offload/file.hpp"
#include "offload/placement.hpp"
#include "report/occupancy.hpp"

namespace remate {
namespace {

constexpr auto store = Move::Kind::store, drop = Move::Kind::free, load = Move::Kind::load;

Graph all_movable(Graph graph, double rate) {
  graph.bandwidth = {.load = rate, .store = rate, .release = rate};
  for (Tensor& tensor : graph.tensors) tensor.movable = true;
  return graph;
}

// The weight t0 is read first and updated last. op1 makes t1, which only op4 reads.
Graph weight_and_activation() {
  Graph graph = make_graph({100, 20}, {{.cost = 1, .inputs = {0}},
                                       {.cost = 1, .outputs = {1}},
                                       {.cost = 1, .workspace = 50},
                                       {.cost = 1},
                                       {.cost = 1, .inputs = {0, 1}, .overwrites = {0}}});
  return all_movable(std::move(graph), 100);
}

Simulation with(const Offloading& offloading, const Graph& graph = weight_and_activation()) {
  return simulate(graph, plain_steps(graph), offloading);
}

TEST(Moves, ATensorInFlightCountsAndItsTransferOverlaps) {
  const Simulation found = with({{{store, 0, 1}, {drop, 0, 2}, {load, 0, 3}}});
  EXPECT_EQ(found.memory, (std::vector<Bytes>{100, 120, 70, 120, 120}));
  EXPECT_EQ(found.cost, 5);
  EXPECT_EQ(found.stored_bytes, 100);
  EXPECT_EQ(found.loaded_bytes, 100);
}

TEST(Moves, AFreeWaitsForItsStoreAndAnOpForItsLoad) {
  const Simulation found = with({{{store, 0, 1}, {drop, 0, 1}, {load, 0, 4}}});
  EXPECT_EQ(found.memory, (std::vector<Bytes>{100, 20, 70, 20, 120}));
  EXPECT_EQ(found.cost, 7);
}

TEST(Moves, AnUnchangedTensorIsOnlyReleased) {
  Graph graph = weight_and_activation();
  graph.bandwidth->release = 400;
  const Simulation found = with(
      {{{load, 0, 0}, {store, 0, 1}, {drop, 0, 1}, {load, 0, 4}, {store, 0, 5}, {drop, 0, 5}}, {0}},
      graph);
  EXPECT_EQ(found.cost, 5 + 1 + 0.25 + 1 + 1);
  EXPECT_EQ(found.stored_bytes, 100);
  EXPECT_EQ(found.loaded_bytes, 200);
}

TEST(Moves, EachBrokenRuleIsNamed) {
  const std::vector<std::pair<Offloading, const char*>> cases{
      {{{{store, 0, 1}, {drop, 0, 2}}}, "is needed, but has not been loaded"},
      {{{{store, 0, 0}}}, "is needed, but has not been loaded"},
      {{{{drop, 0, 1}}}, "out of turn"},
      {{{{load, 0, 1}}}, "out of turn"},
      {{{{store, 1, 1}}}, "no copy of it is alive"},
      {{{{store, 1, 5}}}, "no copy of it is alive"},
      {{{{store, 0, 5}, {drop, 0, 5}}}, "does not end the step where it began"},
      {{{{store, 0, 3}, {drop, 0, 2}}}, "has not been loaded"},
      {{{{store, 0, 6}}}, "out of order or range"},
      {{{{store, 2, 1}}}, "out of range"},
      {{{}, {1}}, "is not resident"}};
  for (const auto& each : cases) expect_error<InvalidPlan>([&] { with(each.first); }, each.second);
  Graph fixed = weight_and_activation();
  fixed.tensors[0].movable = false;
  expect_error<InvalidPlan>([&] { with({{{store, 0, 1}}}, fixed); }, "is not movable");
}

TEST(Moves, FilesSayWhatTheyRequireAndComeBackWhole) {
  const Graph graph = weight_and_activation();
  const Plan planned = plan(graph, {.bytes = 120});
  ASSERT_FALSE(planned.offloading.empty());
  for (const std::string& text : {to_json(graph), to_json(planned)}) {
    EXPECT_NE(text.find(R"("requires":["offload"])"), std::string::npos);
  }
  EXPECT_EQ(parse_graph(to_json(graph)), graph);
  EXPECT_EQ(parse_plan(to_json(planned)), planned);
  EXPECT_EQ(to_json(plan(graph, {.bytes = 170})).find("requires"), std::string::npos);

  Graph stalled = graph;
  stalled.bandwidth->load = 0;
  expect_error<InputError>([&] { parse_graph(to_json(stalled)); }, "more than zero");
}

TEST(Moves, AFileThatDoesNotRequireThemMayUseTheirKeysForItself) {
  const Plan read = parse_plan(R"({"format":"remate-plan","version":1,"steps":[0],"moves":"x"})");
  EXPECT_TRUE(read.offloading.empty());
}

TEST(Offloading, MovesWhereThatIsFastAndRecomputesWhereItIsSlow) {
  const Graph chain = chain_graph(24);
  const Bytes budget = 12'000;
  const Plan fast = plan(all_movable(chain, 10'000), {.bytes = budget});
  EXPECT_EQ(fast.steps.size(), chain.ops.size());
  EXPECT_GT(fast.loaded_bytes, 0);
  EXPECT_EQ(fast.overhead, 0);

  const Plan slow = plan(all_movable(chain, 1), {.bytes = budget});
  EXPECT_EQ(slow.loaded_bytes, 0);
  EXPECT_LE(slow.overhead, plan(chain, {.bytes = budget}).overhead);
}

TEST(Offloading, GoesBelowTheResidentBytesAndItsBoundCountsTheLoads) {
  const Graph graph = all_movable(updated_chain_graph(24), 10);
  const Plan found = plan(graph, {.bytes = resident_bytes(graph) / 2});
  EXPECT_LE(verify(graph, found).peak_bytes, resident_bytes(graph) / 2);
  EXPECT_GT(found.overhead_bound, 1);
  EXPECT_LE(found.overhead_bound, found.overhead);
}

TEST(Offloading, MovesComeOnlyWhereTheRulesAllow) {
  const Graph graph = all_movable(chain_graph(12), 10'000);
  const MoveRules rules{{0, 4, 8, 12, 16, 20}, {{1, 8}}};
  const Plan found = plan_with_moves(graph, plain_steps(graph), 0, rules);
  ASSERT_FALSE(found.offloading.empty());
  for (const Move& move : found.offloading.moves) {
    EXPECT_TRUE(move.step % 4 == 0 || move.step == std::ssize(graph.ops));
    EXPECT_TRUE(move.tensor != 1 || move.step >= 8);
  }
}

TEST(Offloading, EveryBudgetFromTheSmallestUpIsMetOnRandomGraphs) {
  int with_moves = 0;
  for (std::uint64_t seed = 0; seed < 40; ++seed) {
    SCOPED_TRACE(seed);
    Graph graph = all_movable(random_graph(12, seed), 1 + 3.0 * seed);
    for (std::size_t at = seed % 3; at < graph.tensors.size(); at += 3) {
      graph.tensors[at].movable = false;
    }
    const Plan smallest = plan(graph, {.kind = Budget::Kind::smallest});
    for (const Bytes budget :
         {smallest.peak_bytes, (smallest.peak_bytes + smallest.plain_peak_bytes) / 2}) {
      const Plan found = plan(graph, {.bytes = std::max<Bytes>(1, budget)});
      EXPECT_LE(verify(graph, found).peak_bytes, budget);
      EXPECT_LE(found.overhead_bound, found.overhead + 1e-9);
      with_moves += !found.offloading.empty();
      const Occupancy occupancy = find_occupancy(graph, found.steps, found.offloading);
      for (std::size_t step = 0; step < found.steps.size(); ++step) {
        Bytes total = 0;
        for (const Bytes each : occupancy.by_role[step]) total += each;
        EXPECT_EQ(total, occupancy.simulation.memory[step]);
      }
    }
  }
  EXPECT_GT(with_moves, 20);
}

TEST(OffloadFile, AnExtentKeepsWhatWasWrittenToItEitherWay) {
  for (const Bytes expected_bytes : {Bytes{0}, Bytes{1} << 60}) {
    const auto file = std::make_shared<OffloadFile>(testing::TempDir());
    file->expect(expected_bytes);
    EXPECT_EQ(file->is_cached(), expected_bytes == 0);
    std::vector<std::unique_ptr<Extent>> extents;
    const auto size_of = [](int number) { return Bytes{9000} << (number % 10); };
    for (int number = 0; number < 20; ++number) {
      const std::vector<std::byte> source(size_of(number), static_cast<std::byte>(number));
      Extent& extent =
          *extents.emplace_back(std::make_unique<Extent>(file, size_of(number), number));
      EXPECT_EQ(reinterpret_cast<std::uintptr_t>(extent.data()) % 64, number);
      extent.finish_write(source.data());
      extent.begin_load(true);
      extent.wait();
      extent.data()[1] = std::byte{99};
      extent.begin_release();
      if (number % 3 == 2) extents[number - 1].reset();  // later ones take its place
    }
    for (int number = 0; number < 20; ++number) {
      if (!extents[number]) continue;
      extents[number]->release();
      std::vector<std::byte> expected(size_of(number), static_cast<std::byte>(number)),
          read(expected.size());
      expected[1] = std::byte{99};
      extents[number]->read(read.data());
      EXPECT_TRUE(read == expected);
      EXPECT_TRUE(std::equal(expected.begin(), expected.end(), extents[number]->data()));
    }
  }
}

TEST(OffloadFile, SaysWhyItHasNoRoom) {
  expect_error<FileError>([] { OffloadFile("/no/such/folder"); }, "No such file");
  OffloadFile file(testing::TempDir());
  expect_error<FileError>([&] { file.reserve(Bytes{1} << 59, 1); }, "cannot store");
}

}  // namespace
}  // namespace remate
