// What the reports rest on: memory by role, escaping, and graphs at other batch sizes.
#include <gtest/gtest.h>

#include <numeric>

#include "batch/search.hpp"
#include "draw/escape.hpp"
#include "expect_error.hpp"
#include "graph/file_io.hpp"
#include "graphs.hpp"
#include "remate/report.hpp"
#include "report/occupancy.hpp"

namespace remate {
namespace {

TEST(Occupancy, RolesAddUpToTheSimulatedMemory) {
  for (std::uint64_t seed = 0; seed < 30; ++seed) {
    const Graph graph = random_graph(12, seed);
    const Plan sparing = plan(graph, {.kind = Budget::Kind::none}, {.solver = "keep-none"});
    const Occupancy occupancy = find_occupancy(graph, sparing.steps);
    std::vector<Bytes> sums;
    for (const RoleBytes& roles : occupancy.by_role) {
      sums.push_back(std::accumulate(roles.begin(), roles.end(), Bytes{0}));
    }
    EXPECT_EQ(sums, occupancy.simulation.memory) << "seed " << seed;
  }
}

TEST(Escape, ReplacesWhatAFileCannotHold) {
  EXPECT_EQ(xml_text("a\x01\xff\xed\xa0\x80é"), "a\\x01����é");
  EXPECT_EQ(json_string("\n<\xc3"), "\"\\n\\u003c�\"");
  EXPECT_EQ(xml_text("\uffff<\ufffe"), "�&#60;�");
  EXPECT_EQ(dot_string("é\t\""), "\"é \\\"\"");
  EXPECT_EQ(csv_field(" @a\"\r"), "\"' @a\"\"\\x0d\"");
  EXPECT_EQ(shorten("éééééééééé", 12), "é...ééé");
}

TEST(Plot, APngNeedsARasteriser) {
  const Graph graph = chain_graph(4);
  const Plan kept = plan(graph, {.kind = Budget::Kind::none}, {.solver = "keep-all"});
  const std::filesystem::path path = std::filesystem::path(::testing::TempDir()) / "remate.png";
  expect_error<InputError>([&] { save_plot(graph, kept, Plot::memory, path); }, "rasterise");
  const auto first_word = [](const std::string& svg) { return svg.substr(0, 4); };
  save_plot(graph, kept, Plot::memory, path, {.rasterise = first_word});
  EXPECT_EQ(read_text(path), "<svg");
  std::filesystem::remove(path);
}

// Twelve layers, with 100 bytes a sample in each tensor.
BatchScaling chain_scaling() {
  std::map<BatchSize, Graph> captures;
  for (const BatchSize batch : {2, 3}) {
    for (Tensor& tensor : (captures[batch] = chain_graph(12)).tensors) tensor.bytes = 100 * batch;
  }
  return BatchScaling(captures);
}

TEST(BatchScaling, IsExactForLinearAndQuadraticSizes) {
  const auto graph_at = [](BatchSize batch) {
    return make_graph({64, 40 * batch + 8, 4 * batch * batch},
                      {{.inputs = {0}, .outputs = {1}, .workspace = 7 * batch + 100},
                       {.inputs = {1}, .outputs = {2}}});
  };
  const BatchScaling scaling({{2, graph_at(2)}, {3, graph_at(3)}, {5, graph_at(5)}});
  for (const BatchSize batch : {1, 4, 1000}) {
    EXPECT_EQ(fingerprint(scaling.at(batch)), fingerprint(graph_at(batch)));
  }
  expect_error<InputError>([&] { BatchScaling({{2, graph_at(2)}}).at(1); }, "two batch sizes");
  expect_error<InputError>(
      [&] {
        BatchScaling({{2, graph_at(2)}, {3, chain_graph(2)}}).at(1);
      },
      "ops change with the batch size");
  const BatchScaling flat({{2, graph_at(2)}, {3, graph_at(2)}});
  expect_error<InputError>([&] { largest_batch(flat, 10'000, {}, {}); }, "hardly depends");
}

TEST(BatchScaling, MatchesConstantsThatComeInAnotherOrder) {
  const auto graph_at = [](BatchSize batch) {
    Graph graph = make_graph({10 * batch}, {{.outputs = {0}}});
    graph.tensors.push_back({"constant", batch == 2 ? 4 : 5000});
    graph.tensors.push_back({"constant", batch == 2 ? 5000 : 4});
    if (batch != 2) graph.tensors.push_back({"constant", 4});
    return graph;
  };
  const BatchScaling scaling({{2, graph_at(2)}, {4, graph_at(4)}});
  EXPECT_EQ(scaling.at(100).tensors, graph_at(100).tensors);
}

TEST(BatchScaling, AProbedGraphGrowsAsUnprobedOnesDo) {
  const auto graph_at = [](BatchSize batch, Bytes per_sample, Bytes fixed) {
    return make_graph({64, 40 * batch, 4 * batch * batch},
                      {{.inputs = {0}, .outputs = {1}, .workspace = per_sample * batch},
                       {.inputs = {1}, .outputs = {2}},
                       {.inputs = {0}, .workspace = fixed}});
  };
  const Graph grown = resize_probed(graph_at(2, 7, 100), graph_at(2, 0, 0), graph_at(6, 0, 0), 3);
  EXPECT_EQ(fingerprint(grown), fingerprint(graph_at(6, 7, 100)));
}

TEST(LargestBatch, KeepsTheBudgetAndTheOverheadLimit) {
  // Plainly 14 tensors are alive, and at the least 4. At first, each one saved costs a run in 24.
  const BatchScaling scaling = chain_scaling();
  const auto largest = [&](std::optional<double> limit) {
    return largest_batch(scaling, 56'000, limit, {});
  };
  EXPECT_EQ(largest(0).batch, 40);
  const BatchLimit within = largest(4.5 / 24);
  EXPECT_EQ(within.plain_batch, 40);
  EXPECT_EQ(within.batch, 56);
  EXPECT_DOUBLE_EQ(within.overhead, 4.0 / 24);
  const BatchSize most = largest({}).batch;
  EXPECT_LE(plan(scaling.at(most), {.bytes = 56'000}).peak_bytes, 56'000);
  EXPECT_GT(plan(scaling.at(most + 1), {.kind = Budget::Kind::smallest}).peak_bytes, 56'000);
  EXPECT_EQ(safe_largest_batch(scaling, 56'000, 0, {}).batch, 39);
  expect_error<BudgetError>([&] { safe_largest_batch(scaling, 399, {}, {}); },
                            "even for a batch of 1");
  expect_error<BudgetError>([&] { safe_largest_batch(scaling, 1300, 0, {}); },
                            "raise max_overhead");
  expect_error<InputError>([&] { largest(-1); }, "zero or more");
}

}  // namespace
}  // namespace remate
