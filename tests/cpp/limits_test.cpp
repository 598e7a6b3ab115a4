// Input at the stated limits, and beyond them.
#include "graph/limits.hpp"

#include <gtest/gtest.h>

#include "expect_error.hpp"
#include "graph/formats.hpp"
#include "graph/json_limits.hpp"
#include "graphs.hpp"
#include "trace/reader.hpp"

namespace remate {
namespace {

std::string repeated(std::string_view item, std::size_t count) {
  std::string text;
  text.reserve(item.size() * count);
  while (count-- > 0) text += item;
  return text;
}

std::string list_of(const std::string& key, std::size_t count) {
  return R"({"name": "ops", ")" + key + "\":\n[" + repeated("0,", count - 1) + "0]}";
}

TEST(Limits, ListsAreCountedBeforeTheyAreParsed) {
  EXPECT_NO_THROW(check_json_limits(list_of("ops", max_ops)));
  EXPECT_NO_THROW(check_json_limits(list_of("steps", max_ops + 1)));
  expect_error<InputError>([] { parse_graph(list_of("ops", max_ops + 1)); },
                           "line 2, column 8000001: the list is over the limit of 4000000 ops");
  expect_error<InputError>([] { parse_graph(list_of("tensors", max_tensors + 1)); },
                           "limit of 16000000 tensors");
  expect_error<InputError>([] { parse_plan(list_of("steps", max_json_values)); },
                           "limit of 50000000 values");
}

TEST(Limits, BracketsInAStringAreNoNesting) {
  const std::string deep = repeated("[", max_json_depth + 1);
  EXPECT_NO_THROW(check_json_limits(R"({"name": "\")" + deep + R"("})"));
  expect_error<InputError>([&] { check_json_limits(deep); }, "line 1, column 65");
}

TEST(Limits, AProfileCannotMultiplyALongName) {
  const auto part = [](char key, const std::string& bytes) {
    std::string size;
    for (int shift = 0; shift <= 21; shift += 7) {
      size += static_cast<char>((bytes.size() >> shift & 0x7f) | (shift < 21 ? 0x80 : 0));
    }
    return static_cast<char>(key << 3 | 2) + size + bytes;
  };
  const auto profile = [&](std::size_t events) {
    const std::string names = part(4, part(2, part(4, std::string(1 << 20, 'n'))));
    return part(1, names + part(3, repeated(part(4, ""), events)));
  };
  EXPECT_EQ(read_xplane(profile(3)).size(), 3);
  expect_error<InputError>([&] { read_xplane(profile(100'000)); }, "over the limit of 1.00 GiB");
}

TEST(Limits, ATraceMayHoldLongListsThatAreNotEvents) {
  const std::string text = R"([{"ph": "X", "args": {"frames": [)" + repeated("{},", 1'000'000) +
                           R"({"ts": 7}]}, "ts": 1, "dur": 2}])";
  const std::vector<TimedEvent> events = read_chrome_trace(text);
  ASSERT_EQ(events.size(), 1);
  EXPECT_EQ(events[0].start, 1);
}

}  // namespace
}  // namespace remate
