#include "report/comparison.hpp"

#include <fmt/format.h>

#include <algorithm>
#include <nlohmann/json.hpp>

#include "graph/text.hpp"

namespace remate {
namespace {

// A plan over the budget has a bound for its own peak, which says nothing here.
double best_bound(const Comparison& comparison) {
  double bound = 0;
  for (const Contender& contender : comparison.contenders) {
    if (contender.plan && contender.plan->peak_bytes <= comparison.budget_bytes) {
      bound = std::max(bound, contender.plan->overhead_bound);
    }
  }
  return bound;
}

}  // namespace

std::string comparison_table(const Comparison& comparison) {
  constexpr std::string_view row = "\n{:<26}  {:>10}  {:>9}  {:>7}  {}";
  std::string table =
      fmt::format("Budget {}, plain peak {}. No plan that fits has an overhead under {:.2f}%.",
                  format_bytes(comparison.budget_bytes), format_bytes(comparison.plain_peak_bytes),
                  100 * best_bound(comparison));
  table += fmt::format(row, "solver", "peak", "overhead", "seconds", "status");
  for (const Contender& contender : comparison.contenders) {
    const std::optional<Plan>& plan = contender.plan;
    std::string name = contender.solver;
    if (!contender.candidates.empty()) name += " (" + contender.candidates + ")";
    std::string status = contender.status;
    if (plan && plan->gap) status += fmt::format(", gap {:.3g}%", 100 * *plan->gap);
    if (!contender.reason.empty()) status += ": " + contender.reason;
    table += fmt::format(row, name, plan ? format_bytes(plan->peak_bytes) : "-",
                         plan ? fmt::format("{:.2f}%", 100 * plan->overhead) : "-",
                         fmt::format("{:.2f}", contender.seconds), status);
  }
  return table;
}

std::string comparison_json(const Comparison& comparison) {
  using Json = nlohmann::ordered_json;
  const auto text = [](const std::string& value) { return value.empty() ? Json() : Json(value); };
  Json rows = Json::array();
  for (const Contender& contender : comparison.contenders) {
    const std::optional<Plan>& plan = contender.plan;
    rows.push_back({{"solver", contender.solver},
                    {"candidates", text(contender.candidates)},
                    {"status", contender.status},
                    {"reason", text(contender.reason)},
                    {"peak_bytes", plan ? Json(plan->peak_bytes) : Json()},
                    {"cost", plan ? Json(plan->cost) : Json()},
                    {"overhead", plan ? Json(plan->overhead) : Json()},
                    {"gap", plan && plan->gap ? Json(*plan->gap) : Json()},
                    {"seconds", contender.seconds}});
  }
  return Json{{"budget_bytes", comparison.budget_bytes},
              {"plain_peak_bytes", comparison.plain_peak_bytes},
              {"overhead_bound", best_bound(comparison)},
              {"solvers", rows}}
      .dump(-1, ' ', false, Json::error_handler_t::replace);
}

}  // namespace remate
