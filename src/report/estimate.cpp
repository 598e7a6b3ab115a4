#include "report/estimate.hpp"

#include <fmt/format.h>

#include "graph/text.hpp"
#include "planner/planner.hpp"
#include "report/peak.hpp"
#include "report/table.hpp"

namespace remate {

Estimate make_estimate(std::string device, Bytes budget, const PlanOfGraph& plain,
                       const PlanOfGraph& smallest, const std::optional<PlanOfGraph>& within) {
  const PlanOfGraph& chosen = within ? *within : smallest;
  const Peak peak = find_peak(chosen.graph, chosen.plan);
  const Peak plain_peak = find_peak(plain.graph, plain.plan);
  return {.device = std::move(device),
          .budget = budget,
          .fits = within.has_value(),
          .smallest_budget = smallest.plan.budget_bytes,
          .plain_peak = plain_peak.bytes,
          .peak = peak.bytes,
          .slowdown = chosen.plan.overhead,
          .by_owner = peak.by_role,
          .plain_by_owner = plain_peak.by_role};
}

Bytes budget_bytes(const Budget& budget, Bytes plain_peak, Bytes smallest_budget) {
  if (budget.kind == Budget::Kind::smallest) return smallest_budget;
  const Graph resident{.tensors = {{"", plain_peak}}};
  return Planner(resident, {}).resolve(budget);
}

std::string estimate_table(const Estimate& estimate, const std::vector<TableRow>& more) {
  const auto columns = [](const std::string& plain, const std::string& planned) {
    return fmt::format("{:>10}  {:>10}", plain, planned);
  };
  std::vector<TableRow> rows{
      {"budget", format_bytes(estimate.budget)},
      {"fits", estimate.fits ? "yes" : "no"},
      {"smallest budget", fmt::format("{} ({} bytes)", format_bytes(estimate.smallest_budget),
                                      estimate.smallest_budget)},
      {"expected slowdown", fmt::format("{:+.0f}%{}", 100 * estimate.slowdown,
                                        estimate.fits ? "" : " at the smallest")}};
  rows.insert(rows.end(), more.begin(), more.end());
  rows.emplace_back("at the peak", columns("plain", estimate.fits ? "planned" : "smallest"));
  for (std::size_t role = 0; role < role_count; ++role) {
    rows.emplace_back(fmt::format("  {}", role_names.at(role)),
                      columns(format_bytes(estimate.plain_by_owner[role]),
                              format_bytes(estimate.by_owner[role])));
  }
  rows.emplace_back("  total",
                    columns(format_bytes(estimate.plain_peak), format_bytes(estimate.peak)));
  return format_table("Remate estimate for " + estimate.device, rows);
}

}  // namespace remate
