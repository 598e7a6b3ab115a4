#include "graph/json_limits.hpp"

#include <fmt/format.h>

#include <algorithm>

#include "graph/limits.hpp"
#include "remate/errors.hpp"

namespace remate {
namespace {

[[noreturn]] void fail_at(std::string_view text, std::size_t at, std::string_view fault) {
  const std::string_view before = text.substr(0, at);
  const std::size_t line_start = before.rfind('\n') + 1;  // npos + 1 is 0
  throw InputError(fmt::format("line {}, column {}: {}", std::ranges::count(before, '\n') + 1,
                               at - line_start + 1, fault));
}

std::size_t closing_quote(std::string_view text, std::size_t opening) {
  std::size_t at = opening + 1;
  while (at < text.size() && text[at] != '"') at += text[at] == '\\' ? 2 : 1;
  return at;
}

std::size_t most_items(std::string_view key) {
  return key == "ops" ? max_ops : key == "tensors" ? max_tensors : max_json_values + 1;
}

}  // namespace

void check_json_limits(std::string_view text) {
  std::ptrdiff_t depth = 0;
  std::size_t values = 1;
  std::string_view key;  // of the top-level entry that is open
  std::size_t room = 0;  // for more items in that entry
  for (std::size_t at = 0; at < text.size(); ++at) {
    const char letter = text[at];
    if (letter == '"') {
      const std::size_t end = closing_quote(text, at);
      if (depth == 1) {
        key = text.substr(at + 1, end - at - 1);
        room = most_items(key);
      }
      at = end;
    } else if (letter == ']' || letter == '}') {
      --depth;
    } else if (letter == ',' || letter == '[' || letter == '{') {
      if (letter != ',' && ++depth > max_json_depth) {
        fail_at(text, at, fmt::format("the JSON is nested more than {} deep", max_json_depth));
      }
      if (++values > max_json_values) {
        fail_at(text, at, fmt::format("the JSON is over the limit of {} values", max_json_values));
      }
      if (depth == 2 && !key.empty() && room-- == 0) {
        fail_at(text, at, fmt::format("the list is over the limit of {} {}", most_items(key), key));
      }
    }
  }
}

}  // namespace remate
