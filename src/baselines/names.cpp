#include "baselines/names.hpp"

#include <fmt/format.h>
#include <fmt/ranges.h>

#include <algorithm>
#include <cctype>
#include <set>
#include <string_view>
#include <tuple>

#include "graph/text.hpp"
#include "remate/errors.hpp"

namespace remate {
namespace {

constexpr std::size_t matches_shown = 3;
constexpr std::size_t longest_compared = 200;

// The fewest edits that turn `wanted` into some part of `name`, whatever the case.
std::size_t edits_to_part(std::string_view wanted, std::string_view name) {
  const auto lower = [](unsigned char letter) { return std::tolower(letter); };
  std::vector<std::size_t> row(name.size() + 1);
  for (const char letter : wanted) {
    std::size_t diagonal = row[0]++;
    for (std::size_t at = 0; at < name.size(); ++at) {
      const std::size_t replaced = diagonal + (lower(letter) == lower(name[at]) ? 0 : 1);
      diagonal = row[at + 1];
      row[at + 1] = std::min({replaced, row[at] + 1, diagonal + 1});
    }
  }
  return std::ranges::min(row);
}

[[noreturn]] void refuse_name(const Graph& graph, std::string_view unknown) {
  const std::string_view wanted = unknown.substr(0, longest_compared);
  std::set<std::tuple<std::size_t, std::size_t, std::string_view>> nearest;
  const auto consider = [&](std::string_view name) {
    const std::size_t edits = edits_to_part(wanted, name.substr(0, longest_compared));
    if (2 * edits <= wanted.size()) nearest.emplace(edits, name.size(), name);
    if (nearest.size() > matches_shown) nearest.erase(std::prev(nearest.end()));
  };
  for (const Tensor& tensor : graph.tensors) consider(tensor.name);
  for (const Op& op : graph.ops) consider(op.name);
  std::vector<std::string> matches;
  matches.reserve(nearest.size());
  for (const auto& [edits, length, name] : nearest) matches.push_back(quote(name));
  throw InputError(
      fmt::format("cannot keep {}: no tensor or op has that name{}", quote(unknown),
                  matches.empty() ? " or a similar one"
                                  : fmt::format("; did you mean {}?", fmt::join(matches, " or "))));
}

}  // namespace

std::vector<bool> tensors_named(const Graph& graph, std::span<const std::string> names) {
  const std::set<std::string_view> wanted(names.begin(), names.end());
  std::set<std::string_view> unmatched = wanted;
  const auto is_wanted = [&](std::string_view name) {
    unmatched.erase(name);
    return wanted.contains(name);
  };
  std::vector<bool> named;
  named.reserve(graph.tensors.size());
  for (const Tensor& tensor : graph.tensors) named.push_back(is_wanted(tensor.name));
  for (const Op& op : graph.ops) {
    if (!is_wanted(op.name)) continue;
    for (const TensorId output : op.outputs) named[output] = true;
  }
  for (const std::string& name : names) {
    if (unmatched.contains(name)) refuse_name(graph, name);
  }
  return named;
}

}  // namespace remate
