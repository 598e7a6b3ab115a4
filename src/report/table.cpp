#include "report/table.hpp"

#include <fmt/format.h>

#include <algorithm>
#include <cmath>
#include <set>

#include "draw/escape.hpp"
#include "graph/text.hpp"

namespace remate {

std::string format_table(const std::string& title, const std::vector<TableRow>& rows) {
  std::size_t width = 0;
  for (const TableRow& row : rows) width = std::max(width, row.first.size());
  std::string table = title;
  for (const auto& [label, value] : rows) {
    table += fmt::format("\n  {:<{}}  {}", label, width, value);
  }
  return table;
}

std::string format_seconds(double seconds) {
  if (seconds == 0) return "0";
  if (seconds >= 0.9995) return fmt::format("{:.2f} s", seconds);
  if (seconds >= 0.9995e-3) return fmt::format("{:.3g} ms", 1e3 * seconds);
  return fmt::format("{:.3g} us", std::round(1e9 * seconds) / 1e3);
}

std::string format_share(double part, double whole) {
  return fmt::format("{:.1f}%", whole > 0 ? 100 * part / whole : 0);
}

std::string layer_label(std::string_view name) {
  return name.empty() ? "(no layer)" : printable(shorten(name, 100));
}

std::vector<TableRow> plan_rows(const Plan& plan, const std::string& baseline) {
  const std::size_t op_count = std::set(plan.steps.begin(), plan.steps.end()).size();
  std::vector<TableRow> rows;
  if (plan.budget_bytes > 0) rows.emplace_back("budget", format_bytes(plan.budget_bytes));
  std::string peak = format_bytes(plan.peak_bytes);
  if (plan.plain_peak_bytes > 0) {  // a plan file need not state it
    rows.emplace_back("resident", format_bytes(plan.resident_bytes));
    rows.emplace_back("plain peak", format_bytes(plan.plain_peak_bytes));
    peak += fmt::format(" ({:.0f}% of plain)", 100.0 * plan.peak_bytes / plan.plain_peak_bytes);
  }
  rows.emplace_back("planned peak", peak);
  rows.emplace_back("recomputed", fmt::format("{} extra runs on top of {} ops",
                                              plan.steps.size() - op_count, op_count));
  if (!plan.offloading.empty()) {
    rows.emplace_back(
        "offloaded", fmt::format("{} stored and {} loaded in each step",
                                 format_bytes(plan.stored_bytes), format_bytes(plan.loaded_bytes)));
  }
  rows.emplace_back("expected slowdown",
                    fmt::format("{:+.1f}% against {}", 100 * plan.overhead, baseline));
  return rows;
}

std::string plan_table(const Plan& plan, const std::string& baseline) {
  return format_table("Remate plan", plan_rows(plan, baseline));
}

}  // namespace remate
