#include "report/peak.hpp"

#include <fmt/format.h>
#include <fmt/ranges.h>

#include <algorithm>

#include "graph/text.hpp"
#include "report/table.hpp"

namespace remate {
namespace {

std::string in_layer(const Peak::Entry& entry) {
  return entry.layer.empty() ? "" : " in layer " + quote(entry.layer);
}

}  // namespace

Peak find_peak(const Graph& graph, std::span<const OpId> steps, std::size_t shown) {
  return find_peak(graph, Plan{.steps = {steps.begin(), steps.end()}}, shown);
}

Peak find_peak(const Graph& graph, const Plan& plan, std::size_t shown) {
  const std::vector<OpId>& steps = plan.steps;
  Occupancy occupancy = find_occupancy(graph, steps, plan.offloading);
  Peak peak{.bytes = occupancy.simulation.peak_bytes};
  if (steps.empty()) return peak;
  const Step step = occupancy.simulation.peak_step;
  peak.op = &graph.ops[steps[step]];
  peak.by_role = occupancy.by_role[step];

  std::erase_if(occupancy.holdings, [&](const Holding& holding) { return !holding.covers(step); });
  std::ranges::stable_sort(occupancy.holdings, std::greater(), &Holding::bytes);
  for (const Holding& holding : occupancy.holdings) {
    if (peak.largest.size() < shown) {
      const TensorUse& use = occupancy.uses[holding.tensor];
      peak.largest.push_back(
          {graph.tensors[holding.tensor].name, std::string(use.layer), use.role, holding.bytes});
    } else {
      ++peak.other_count;
      peak.other_bytes += holding.bytes;
    }
  }
  return peak;
}

std::string peak_table(const Peak& peak, const std::string& title) {
  std::string heading = fmt::format("{}: {}", title, format_bytes(peak.bytes));
  if (peak.op == nullptr) return heading;
  std::vector<TableRow> roles;
  for (std::size_t role = 0; role < role_count; ++role) {
    if (peak.by_role[role] == 0) continue;
    roles.emplace_back(role_names.at(role), format_bytes(peak.by_role[role]));
  }
  std::vector<TableRow> tensors;
  for (const Peak::Entry& entry : peak.largest) {
    tensors.emplace_back(format_bytes(entry.bytes), quote(entry.name) + in_layer(entry));
  }
  if (peak.other_count > 0) {
    tensors.emplace_back(format_bytes(peak.other_bytes), fmt::format("{} more", peak.other_count));
  }
  return format_table(heading + ", at op " + quote(peak.op->name), roles) + "\n" +
         format_table("Largest tensors there", tensors);
}

std::string peak_list(const Peak& peak) {
  std::vector<std::string> parts;
  parts.reserve(peak.largest.size() + 2);
  for (const Peak::Entry& entry : peak.largest) {
    parts.push_back(
        fmt::format("{} ({}){}", quote(entry.name), format_bytes(entry.bytes), in_layer(entry)));
  }
  if (peak.other_count > 0) {
    parts.push_back(fmt::format("{} more ({})", peak.other_count, format_bytes(peak.other_bytes)));
  }
  if (peak.op != nullptr && peak.op->workspace > 0) {
    parts.push_back(fmt::format("workspace ({})", format_bytes(peak.op->workspace)));
  }
  return fmt::to_string(fmt::join(parts, ", "));
}

std::string explain_exhaustion(const Graph& graph, const Plan& plan) {
  return fmt::format(
      "Memory ran out in a step that Remate planned for a budget of {}. Lower the budget, or free "
      "what else is on the device. Some weights may already have been updated.\n{}",
      format_bytes(plan.budget_bytes), peak_table(find_peak(graph, plan), "Planned peak"));
}

}  // namespace remate
