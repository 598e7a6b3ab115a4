#include <gtest/gtest.h>

#include "aten/rules.hpp"
#include "aten/workspace.hpp"

namespace remate {
namespace {

TEST(AtenRules, AnOrdinaryOpAndAnUnknownOneHaveNone) {
  for (const char* kind : {"add", "topk_backward", ""}) {
    const AtenRule rule = aten_rule(kind);
    EXPECT_FALSE(rule.hides_statistics || rule.decides || rule.has_own_random_state ||
                 rule.hides_view || rule.only_allocates || rule.rejects_zeros)
        << kind;
    EXPECT_EQ(rule.hidden_write, "") << kind;
  }
}

TEST(AtenRules, MultinomialDecidesAndNeedsAPositiveSum) {
  EXPECT_TRUE(aten_rule("multinomial").decides);
  EXPECT_TRUE(aten_rule("multinomial").rejects_zeros);
  // One is no valid index into a single row.
  for (const char* kind : {"gather", "embedding", "index"})
    EXPECT_FALSE(aten_rule(kind).rejects_zeros) << kind;
}

TEST(AtenRules, AGpusRecurrentLayerWritesItsDropoutStateAndItsReserve) {
  for (const std::string kind : {"_cudnn_rnn", "miopen_rnn"}) {
    EXPECT_TRUE(aten_rule(kind).has_own_random_state);
    EXPECT_EQ(aten_rule(kind).hidden_write, "dropout_state");
    EXPECT_EQ(aten_rule(kind + "_backward").hidden_write, "reserve");
  }
}

TEST(AtenRules, AFillerWithoutAValueOnlyAllocates) {
  ASSERT_EQ(aten_fillers().at("ones_like"), 1);
  for (const auto& [kind, value] : aten_fillers()) {
    EXPECT_EQ(aten_rule(kind).only_allocates, !value.has_value()) << kind;
  }
}

Operand matrix(Bytes item_bytes, std::vector<std::int64_t> strides = {10, 1}) {
  const bool is_contiguous = strides == std::vector<std::int64_t>{10, 1};
  return {std::move(strides), 100, item_bytes, true, is_contiguous};
}

TEST(AssumedWorkspace, OnlyTheCpuCastsANarrowerOperandBeforehand) {
  const AtenCall add{"add", true, false, {matrix(2), matrix(4), matrix(8, {})}, 400};
  EXPECT_EQ(assumed_workspace(add, 2, false), 400);
  EXPECT_EQ(assumed_workspace(add, 0, false), 0);
}

TEST(AssumedWorkspace, AProductCopiesAnExpandedMatrixAndNotATransposedOne) {
  const AtenCall product{
      "addmm", false, false, {matrix(4, {0, 1}), matrix(4, {1, 10}), matrix(4, {0, 1})}, 400};
  EXPECT_EQ(assumed_workspace(product, 2, false), 400);
  const AtenCall narrow{"mm", false, false, {matrix(2), matrix(2)}, 200};
  EXPECT_EQ(assumed_workspace(narrow, 2, false) - assumed_workspace(narrow, 2, true), 400);
  EXPECT_EQ(assumed_workspace(narrow, 0, false), 0);
}

TEST(AssumedWorkspace, AnUnknownKernelMayCopyEverything) {
  for (const char* kind : {"", "convolution"}) {
    EXPECT_EQ(assumed_workspace({kind, false, false, {matrix(4)}, 50}, 0, false), 450) << kind;
  }
  EXPECT_EQ(assumed_workspace({"cumsum", false, false, {matrix(4, {1, 10})}, 400}, 0, false), 400);
  EXPECT_EQ(assumed_workspace({"sum", false, true, {matrix(4, {1, 10})}, 4}, 0, false), 0);
}

}  // namespace
}  // namespace remate
