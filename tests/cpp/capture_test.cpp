// From records to a graph, and from its plan back to instructions.
#include <gtest/gtest.h>

#include <string>

#include "capture/builder.hpp"
#include "capture/costs.hpp"
#include "expect_error.hpp"
#include "graph/structure.hpp"
#include "schedule/lower.hpp"
#include "schedule/simulate.hpp"

namespace remate {
namespace {

class Captured : public testing::Test {
 protected:
  ValueId compute(const std::string& name, std::vector<ValueId> inputs, NodeRecord record = {}) {
    record.name = name;
    record.inputs = std::move(inputs);
    record.outputs = {{.bytes = 100}};
    return builder.add_node(record).front();
  }

  ValueId view(ValueId base) {
    return builder.add_node({.name = "view", .inputs = {base}, .outputs = {{.view_of = base}}})[0];
  }

  void write(const std::string& name, ValueId target) {
    builder.add_node({.name = name, .inputs = {target}, .writes = {target}});
  }

  // Each instruction as "outputs=name(inputs)", with a quote after a repeat's name.
  static std::string listing(const Capture& capture, const std::vector<OpId>& steps) {
    const char* const kinds[] = {"", "copy", "save", "restore", "free", "cut"};
    const auto slots = [](const std::vector<Slot>& list) {
      std::string text;
      for (const Slot slot : list) text += (text.empty() ? "" : ",") + std::to_string(slot);
      return text;
    };
    const Program program = lower(capture, steps);
    std::string text;
    for (const Instruction& each : program.instructions) {
      if (!each.outputs.empty()) text += slots(each.outputs) + "=";
      text += each.kind == Instruction::Kind::run ? capture.nodes[each.node].record.name
                                                  : kinds[static_cast<int>(each.kind)];
      text += (each.repeat ? "'(" : "(") + slots(each.inputs) + ") ";
    }
    return text + "return(" + slots(program.results) + ")";
  }

  GraphBuilder builder;
  ValueId x = builder.add_resident("x", {.bytes = 10});
};

TEST_F(Captured, ViewsFoldIntoTheirStorageAndAreRebuiltForEachReader) {
  const ValueId twice_viewed = view(view(compute("f", {x})));
  const ValueId result = compute("h", {compute("g", {twice_viewed}), twice_viewed});
  const Capture capture = builder.build("", {result});
  ASSERT_EQ(capture.graph.ops.size(), 3);
  EXPECT_EQ(capture.graph.ops[1].inputs, capture.graph.ops[0].outputs);
  EXPECT_EQ(listing(capture, {0, 1, 0, 2}),
            "1=f(0) 2=view(1) 3=view(2) 4=g(3) free(2,3,1) 5=f'(0) 6=view(5) 7=view(6) 8=h(4,7) "
            "free(6,7,4,5) return(8)");
}

TEST_F(Captured, UnneededOpsAreLeftOutUnlessTheyHaveAnEffect) {
  compute("unread", {compute("read only by unread", {x})});
  compute("draw", {}, {.effect = Effect::random});
  compute("print", {x}, {.effect = Effect::ordered});
  write("update", view(x));
  const Graph graph = builder.build("", {}).graph;
  ASSERT_EQ(graph.ops.size(), 3);
  EXPECT_TRUE(graph.ops[0].recomputable);
  EXPECT_FALSE(graph.ops[1].recomputable);
  EXPECT_EQ(graph.ops[1].after, std::vector<OpId>{0});
  EXPECT_EQ(graph.ops[2].overwrites, std::vector<TensorId>{0});
}

TEST_F(Captured, AWriteCopiesOnlyWhileTheOldValueIsStillNeeded) {
  const ValueId changed = compute("f", {x});
  const ValueId early = compute("g", {changed});
  write("relu", view(changed));
  const Capture capture = builder.build("", {early, changed});
  EXPECT_EQ(listing(capture, {0, 1, 2}), "1=f(0) 2=g(1) 3=view(1) relu(3) free(3) return(2,1)");
  EXPECT_EQ(simulate(capture.graph, plain_steps(capture.graph)).peak_bytes, 210);
  EXPECT_EQ(listing(capture, {0, 2, 1}),
            "1=f(0) 2=copy(1) 3=view(2) relu(3) free(3) 4=g(1) free(1) return(4,2)");
}

TEST_F(Captured, ARepeatedDrawRewindsTheGeneratorAndPutsItBack) {
  const ValueId mask = compute("draw", {}, {.effect = Effect::random});
  const Capture capture = builder.build("", {compute("g", {compute("f", {mask}), mask})});
  EXPECT_EQ(listing(capture, {0, 1, 2}), "1=draw() 2=f(1) 3=g(2,1) free(1,2) return(3)");
  EXPECT_EQ(listing(capture, {0, 1, 0, 2}),
            "1=save() 2=draw() 3=f(2) free(2) 4=save() restore(1) 5=draw'() restore(4) free(4,1) "
            "6=g(3,5) free(3,5) return(6)");
}

TEST_F(Captured, WhatTheCallerHoldsIsMadeOnceAndStays) {
  const ValueId gradient = compute("loss", {compute("f", {x})}, {.effect = Effect::outside});
  const Capture capture = builder.build("", {compute("g", {gradient})});
  EXPECT_FALSE(capture.graph.ops[0].recomputable);
  EXPECT_TRUE(capture.graph.ops[1].barrier);
  EXPECT_EQ(listing(capture, {0, 1, 2}), "1=f(0) 2=cut(1) 3=g(2) free(2) return(3)");
}

TEST_F(Captured, AKeptValueCannotBeDroppedAndMadeAgainAtTheEnd) {
  const Graph graph = builder.build("", {}, {view(compute("f", {x}))}).graph;
  EXPECT_EQ(graph.outputs, graph.ops[0].outputs);
  EXPECT_FALSE(graph.ops[0].recomputable);
}

TEST_F(Captured, AnOutputReusesTheInputThatDiesFirst) {
  const ValueId lasting = compute("f", {x});
  const ValueId dying = compute("g", {x});
  const ValueId sum = compute("add", {x, lasting, dying}, {.reusable = {x, lasting, dying}});
  const ValueId square = compute("square", {sum, sum}, {.reusable = {sum}});
  const Graph graph = builder.build("", {compute("h", {square, lasting})}).graph;
  EXPECT_EQ(graph.ops[2].reuses, (std::vector<Reuse>{{.output = 3, .input = 2}}));
  EXPECT_TRUE(graph.ops[3].reuses.empty());
}

TEST_F(Captured, EstimatesAreScaledToTheMeasuredOps) {
  const ValueId measured = compute("f", {x}, {.seconds = 2.0});
  const Graph graph = builder.build("", {measured, compute("g", {x})}).graph;
  EXPECT_EQ(graph.ops[0].cost, 2.0);
  EXPECT_DOUBLE_EQ(graph.ops[1].cost, 2.0);
}

TEST_F(Captured, BadRecordsAreRefused) {
  expect_error<InputError>([&] { compute("f", {7}); }, "unknown value 7");
  expect_error<InputError>([&] { compute("f", {}, {.writes = {x}}); }, "not an input");
  expect_error<InputError>([&] { compute("f", {x}, {.after = {3}}); }, "unknown op");
}

TEST(Costs, CountTheWorkOfProductsAndConvolutions) {
  using Shapes = std::vector<ValueRecord>;
  const auto flops = [](const char* kind, const Shapes& inputs, const ValueRecord& output) {
    return count_flops(kind, inputs, Shapes{output});
  };
  EXPECT_DOUBLE_EQ(flops("MatMul", {{{3, 2}}, {{3, 5}}}, {{2, 5}}), 2 * 2 * 3 * 5);
  EXPECT_DOUBLE_EQ(flops("bmm", {{{7, 2, 3}}, {{7, 3, 5}}}, {{7, 2, 5}}), 2 * 7 * 2 * 3 * 5);
  const ValueRecord image{{1, 8, 8, 4}};
  const ValueRecord bank{{3, 3, 4, 6}};
  const ValueRecord result{{1, 8, 8, 6}};
  const double work = 2 * 8 * 8 * 6 * 3 * 3 * 4;
  EXPECT_DOUBLE_EQ(flops("Conv2D", {image, bank}, result), work);
  EXPECT_DOUBLE_EQ(flops("Conv2DBackpropInput", {{{4}}, bank, result}, image), work);
  EXPECT_DOUBLE_EQ(flops("Conv2DBackpropFilter", {image, {{4}}, result}, bank), work);
  EXPECT_DOUBLE_EQ(flops("convolution", {{{1, 4, 8, 8}}, {{6, 4, 3, 3}}}, {{1, 6, 8, 8}}), work);
  EXPECT_EQ(flops("AddV2", {image, image}, image), 0);
}

}  // namespace
}  // namespace remate
