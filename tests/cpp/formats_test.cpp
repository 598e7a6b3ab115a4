// Validation, and reading and writing files.
#include "graph/formats.hpp"

#include <gtest/gtest.h>
#include <unistd.h>

#include <array>
#include <cmath>
#include <fstream>
#include <functional>

#include "expect_error.hpp"
#include "graph/file_io.hpp"
#include "graphs.hpp"

namespace remate {
namespace {

namespace fs = std::filesystem;

Graph full_graph() {
  Graph graph = random_graph(200, 1);
  graph.name = "caf\u00e9 \U0001F600";
  graph.ops[0].kind = "Conv2D";
  graph.ops[0].layer = "block/conv";
  graph.ops[0].cost = 0.1 + 0.2;
  graph.ops[0].phase = Phase::forward;
  graph.ops[1].phase = Phase::backward;
  graph.ops[2].phase = Phase::update;
  return graph;
}

class Files : public testing::Test {
 protected:
  Files() { fs::create_directories(folder_); }
  ~Files() override { fs::remove_all(folder_); }

  fs::path path(const char* name) const { return folder_ / name; }

  fs::path write(const std::string& bytes) const {
    std::ofstream(path("written"), std::ios::binary) << bytes;
    return path("written");
  }

 private:
  fs::path folder_ = fs::path(testing::TempDir()) / ("remate-" + std::to_string(getpid()));
};

TEST(Validate, NamesEachFault) {
  const std::pair<std::function<void(Graph&)>, const char*> cases[] = {
      {[](Graph& graph) { graph.tensors[1].bytes = -1; }, "tensor 1 ('t1') has negative bytes"},
      {[](Graph& graph) { graph.tensors[1].bytes = Bytes{1} << 60; }, "too large"},
      {[](Graph& graph) { graph.ops[1].cost = -1; }, "op 1 ('op1') has cost -1"},
      {[](Graph& graph) { graph.ops[1].cost = NAN; }, "has cost nan"},
      {[](Graph& graph) { graph.ops[1].workspace = -1; }, "negative workspace"},
      {[](Graph& graph) { graph.ops[1].inputs = {9}; }, "inputs that name tensor 9"},
      {[](Graph& graph) { graph.ops[1].outputs = {-1}; }, "outputs that name tensor -1"},
      {[](Graph& graph) { graph.ops[1].outputs = {1}; }, "two producers"},
      {[](Graph& graph) { graph.ops[1].inputs = {2}; }, "out of order or form a cycle"},
      {[](Graph& graph) { graph.ops[1].after = {1}; }, "not an earlier op"},
      {[](Graph& graph) { graph.ops[1].overwrites = {1}; }, "not resident"},
      {[](Graph& graph) {
         graph.ops[1].reuses.assign(1, {2, 0});
       },
       "reuses [2, 0]"},
      {[](Graph& graph) {
         graph.ops[1].reuses.assign(2, {2, 1});
       },
       "two 'reuses' pairs"},
      {[](Graph& graph) { graph.outputs = {9}; }, "the graph's outputs name tensor 9"}};
  for (const auto& [spoil, words] : cases) {
    Graph graph = chain_graph(2);
    spoil(graph);
    expect_error<InputError>([&] { validate(graph); }, words);
  }
}

TEST(Fingerprint, CoversStructureButNotNamesOrCosts) {
  const std::string original = fingerprint(chain_graph(2));
  Graph graph = chain_graph(2);
  graph.ops[0].cost = 5;
  graph.ops[0].name = graph.tensors[0].name = "other";
  EXPECT_EQ(fingerprint(graph), original);
  const std::function<void(Op&)> changes[] = {
      [](Op& op) { op.inputs = {0}; },     [](Op& op) { op.workspace = 1; },
      [](Op& op) { op.after = {0}; },      [](Op& op) { op.recomputable = false; },
      [](Op& op) { op.overwrites = {0}; }, [](Op& op) { op.barrier = true; },
      [](Op& op) { op.reuses = {{2, 1}}; }};
  for (const auto& change : changes) {
    graph = chain_graph(2);
    change(graph.ops[1]);
    EXPECT_NE(fingerprint(graph), original);
  }
}

TEST(Formats, NameWhatIsMalformed) {
  const std::string good = R"({"format": "remate-graph", "version": 1, "unknown": {},
      "tensors": [{"name": "x", "bytes": 4096.0}],
      "ops": [{"name": "f", "cost": 1, "inputs": [], "outputs": [0]}], "outputs": [0]})";
  EXPECT_EQ(parse_graph(good).tensors[0].bytes, 4096);
  const std::array<std::string, 3> cases[] = {
      {good, " ", "empty"},
      {good, "[]", "expected an object"},
      {"{}", std::string(100, '['), "nested"},
      {"{},", "{}", "not valid JSON"},
      {"remate-graph", "remate-plan", "expected 'remate-graph'"},
      {R"("version": 1)", R"("version": 2)", "upgrade"},
      {R"("unknown": {})", R"("requires": ["offload", "sharding"])", "requires 'sharding'"},
      {R"("unknown": {})", R"("cost_unit": "ms")", "'seconds' or 'relative'"},
      {"4096.0", "1.5", "tensors[0].bytes: expected a whole number"},
      {"4096.0", "1e30", "below 2^63"},
      {"4096.0", R"("4096")", "found the string '4096'"},
      {R"("cost": 1,)", "", "ops[0] has no 'cost'"},
      {R"("inputs": [])", R"("inputs": [-1])", "ops[0].inputs[0]"},
      {R"("inputs": [])", R"("inputs": [], "barrier": 1)", "true or false"},
      {R"("inputs": [])", R"("inputs": [], "phase": "eval")", "ops[0].phase"},
      {R"("inputs": [])", R"("inputs": [], "reuses": [[0]])", "pair"},
      {R"("inputs": [])", R"("inputs": [0])", "cycle"}};
  for (const auto& [old_part, new_part, words] : cases) {
    std::string text = good;
    text.replace(text.find(old_part), old_part.size(), new_part);
    expect_error<InputError>([&] { parse_graph(text); }, words);
  }
  const std::string start = R"({"format": "remate-plan", "version": 1)";
  expect_error<InputError>([&] { parse_plan(start + "}"); }, "no 'steps'");
  expect_error<InputError>([&] { parse_plan(start + R"(, "steps": [], "budget_bytes": -1})"); },
                           "budget_bytes");
}

TEST_F(Files, KeepEveryKey) {
  const Plan plan{{0, 1, 0}, 900, 800, 0.3, 0.25, 0.125, "auto", "00ff", 100, 1000};
  for (const char* name : {"file.json", "file.json.gz"}) {
    save_graph(full_graph(), path(name));
    EXPECT_EQ(load_graph(path(name)), full_graph());
    save_plan(plan, path(name));
    EXPECT_EQ(load_plan(path(name)), plan);
  }
  EXPECT_EQ(std::ifstream(path("file.json.gz")).get(), 0x1f);
}

TEST_F(Files, MayHaveAByteOrderMarkOrBeUtf16) {
  const std::string text = "{caf\u00e9 \U0001F600}";
  EXPECT_EQ(read_text(write("\xef\xbb\xbf" + text)), text);
  for (const std::u16string wide : {u"\ufeff{caf\u00e9 \U0001F600}", u"{caf\u00e9 \U0001F600}"}) {
    std::string little;
    std::string big;
    for (const char16_t unit : wide) {
      little += {static_cast<char>(unit), static_cast<char>(unit >> 8)};
      big += {static_cast<char>(unit >> 8), static_cast<char>(unit)};
    }
    EXPECT_EQ(read_text(write(little)), text);
    EXPECT_EQ(read_text(write(big)), text);
    expect_error<InputError>([&] { read_text(write(big.substr(0, big.size() - 4))); }, "UTF-16");
  }
}

TEST_F(Files, AreNamedInErrors) {
  expect_error<FileError>([&] { load_graph(path("absent")); }, "absent: cannot read");
  expect_error<FileError>([&] { save_plan({}, path("absent/plan")); }, "plan: cannot write");
  expect_error<InputError>([&] { load_graph(write("{")); }, "written: not valid JSON");
  save_graph(full_graph(), path("cut.gz"));
  fs::resize_file(path("cut.gz"), 100);
  expect_error<InputError>([&] { load_graph(path("cut.gz")); }, "cut.gz: the gzip data is trunc");
}

}  // namespace
}  // namespace remate
