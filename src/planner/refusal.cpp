#include "planner/refusal.hpp"

#include <fmt/format.h>

#include <cmath>

#include "graph/text.hpp"
#include "report/peak.hpp"

namespace remate {
namespace {

std::string describe_peak(const Graph& graph, const Plan& plan) {
  const Peak peak = find_peak(graph, plan);
  const std::string list = peak_list(peak);
  if (list.empty()) return "";
  return fmt::format(", and the peak is at op {}, with {}", quote(peak.op->name), list);
}

// A number this small is rarely meant as bytes.
std::string suggest_unit(Bytes budget, const Plan& smallest) {
  if (budget >= 1024 || smallest.peak_bytes < 1024 + budget) return "";
  return fmt::format(" A bare number is bytes: did you mean {}{}?", budget,
                     budget <= 256 ? "GiB" : "MiB");
}

}  // namespace

BudgetError refuse_budget(const Graph& graph, Bytes budget, const Plan& smallest, bool proven,
                          const std::optional<std::string>& remedy) {
  // Rounded up, so that the share works as a budget too.
  const double percent = std::ceil(1000.0L * smallest.peak_bytes / smallest.plain_peak_bytes) / 10;
  const bool by_default = smallest.solver == "auto";
  const std::string other = remedy.value_or(smallest.resident_bytes >= budget && !graph.bandwidth
                                                ? "a smaller model or optimizer state"
                                            : by_default || proven ? "a smaller batch"
                                                                   : "solver 'auto'");
  const std::string verdict =
      proven       ? "no plan fits"
      : by_default ? "no plan was found for"
                   : fmt::format("solver {} found no plan for", quote(smallest.solver));
  return {
      fmt::format("{} a budget of {} ({} bytes){}.{} The smallest budget found is {} bytes ({}, "
                  "{:.1f}% of the plain peak): {} is resident{}. Ask for that budget or 'min'{}.",
                  verdict, format_bytes(budget), budget,
                  proven ? ": it is proven impossible" : ", though one may exist",
                  suggest_unit(budget, smallest), smallest.peak_bytes,
                  format_bytes(smallest.peak_bytes), percent, format_bytes(smallest.resident_bytes),
                  describe_peak(graph, smallest), other.empty() ? "" : ", or use " + other),
      smallest.peak_bytes, proven};
}

}  // namespace remate
