#include <gtest/gtest.h>

#include "aten/rules.hpp"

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

}  // namespace
}  // namespace remate
