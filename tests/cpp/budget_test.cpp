#include "remate/budget.hpp"

#include <gtest/gtest.h>

#include "expect_error.hpp"

namespace remate {
namespace {

TEST(Budget, ReadsEverySpellingOfASize) {
  const std::pair<const char*, Bytes> cases[] = {{"8000000000", 8'000'000'000},
                                                 {"8e9", 8'000'000'000},
                                                 {"8_000_000_000", 8'000'000'000},
                                                 {"8 gb", 8'000'000'000},
                                                 {"8G", 8'000'000'000},
                                                 {"8\u00a0GB", 8'000'000'000},
                                                 {"8GiB", Bytes{8} << 30},
                                                 {" 1.5 Gi\n", Bytes{3} << 29},
                                                 {"500MB", 500'000'000},
                                                 {"4.35kB", 4350},
                                                 {"4096.0", 4096},
                                                 {"12", 12},
                                                 {"9007199254740993", 9'007'199'254'740'993}};
  for (const auto& [text, bytes] : cases) {
    EXPECT_EQ(parse_budget(text).kind, Budget::Kind::bytes) << text;
    EXPECT_EQ(parse_budget(text).bytes, bytes) << text;
  }
}

TEST(Budget, ReadsSharesAndWords) {
  EXPECT_EQ(parse_budget("50%").kind, Budget::Kind::share);
  EXPECT_EQ(parse_budget("12.5 %").share, 0.125);
  EXPECT_EQ(parse_budget("MIN").kind, Budget::Kind::smallest);
  EXPECT_EQ(parse_budget("auto").kind, Budget::Kind::automatic);
}

TEST(Budget, NamesTheFaultOrTheLikelyMeaning) {
  const std::pair<const char*, const char*> cases[] = {{"0.5", "50%"},
                                                       {"1.5", "1.5GiB"},
                                                       {"1,5GB", "'1.5GB'"},
                                                       {"8,000,000", "'8000000'"},
                                                       {"", "not understood"},
                                                       {"lots", "not understood"},
                                                       {"nan", "not understood"},
                                                       {"inf", "not understood"},
                                                       {"-1GB", "more than zero"},
                                                       {"0%", "more than zero"},
                                                       {"8 gigs", "unknown unit"},
                                                       {"1e30", "too large"},
                                                       {"0.1B", "less than one byte"}};
  for (const auto& entry : cases) {
    expect_error<InputError>([&] { parse_budget(entry.first); }, entry.second);
  }
}

}  // namespace
}  // namespace remate
