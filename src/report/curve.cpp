#include "report/curve.hpp"

#include <fmt/format.h>
#include <fmt/ranges.h>

#include <vector>

#include "graph/text.hpp"

namespace remate {
namespace {

double share(const SweepPoint& point) {
  if (point.plain_peak_bytes == 0) return 1;
  return static_cast<double>(point.budget_bytes) / static_cast<double>(point.plain_peak_bytes);
}

std::string_view status(const SweepPoint& point) {
  return point.plan ? "fits" : point.proven_impossible ? "impossible" : "none found";
}

// A point's figures as JSON and CSV write them: nothing in them needs escaping.
std::vector<std::pair<std::string_view, std::string>> fields(const SweepPoint& point,
                                                             std::string_view absent) {
  const auto figure = [&](auto Plan::*member) {
    return point.plan ? fmt::to_string(*point.plan.*member) : std::string(absent);
  };
  return {{"budget_bytes", fmt::to_string(point.budget_bytes)},
          {"share", fmt::to_string(share(point))},
          {"peak_bytes", figure(&Plan::peak_bytes)},
          {"cost", figure(&Plan::cost)},
          {"overhead", figure(&Plan::overhead)},
          {"overhead_bound", figure(&Plan::overhead_bound)}};
}

}  // namespace

std::string curve_table(std::span<const SweepPoint> curve) {
  std::string table = fmt::format("{:>10}  {:>8}  {:>10}  {:>8}  {:>8}", "budget", "of plain",
                                  "peak", "overhead", "bound");
  for (const SweepPoint& point : curve) {
    table += fmt::format("\n{:>10}  {:>7.1f}%  {:>10}", format_bytes(point.budget_bytes),
                         100 * share(point),
                         point.plan ? format_bytes(point.plan->peak_bytes) : status(point));
    if (!point.plan) continue;
    table += fmt::format("  {:>7.2f}%  {:>7.2f}%", 100 * point.plan->overhead,
                         100 * point.plan->overhead_bound);
  }
  return table;
}

std::string curve_json(std::span<const SweepPoint> curve) {
  std::vector<std::string> rows;
  for (const SweepPoint& point : curve) {
    std::string& row = rows.emplace_back("{");
    for (const auto& [key, value] : fields(point, "null")) {
      row += fmt::format(R"("{}":{},)", key, value);
    }
    row += fmt::format(R"("status":"{}"}})", status(point));
  }
  return fmt::format("[{}]", fmt::join(rows, ",\n "));
}

std::string curve_csv(std::span<const SweepPoint> curve) {
  std::string text;
  for (const auto& field : fields({}, "")) text += fmt::format("{},", field.first);
  text += "status";
  for (const SweepPoint& point : curve) {
    text += '\n';
    for (const auto& field : fields(point, "")) text += field.second + ",";
    text += status(point);
  }
  return text;
}

}  // namespace remate
