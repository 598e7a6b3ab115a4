#include "runtime/step_planner.hpp"

#include <algorithm>

#include "graph/structure.hpp"
#include "schedule/simulate.hpp"

namespace remate {
namespace {

// For the allocator's rounding and fragmentation, and memory that kernels take from elsewhere.
constexpr double automatic_headroom = 0.15;

Bytes share_of(Bytes bytes, double share) {
  return std::max<Bytes>(1, static_cast<Bytes>(std::min(0x1p60, share * bytes)));
}

}  // namespace

Plan StepPlanner::plan(const Graph& graph, const UsableBytes& usable_bytes,
                       const PlanOptions& options) {
  Budget now = budget_;
  if (budget_.kind == Budget::Kind::share) {
    const Bytes plain_peak = simulate(graph, plain_steps(graph)).peak_bytes;
    if (share_of(plain_peak, budget_.share) <= bytes_) now = {.bytes = bytes_};
  } else if (bytes_ > 0) {
    now = {.bytes = bytes_};
  } else if (budget_.kind == Budget::Kind::automatic) {
    now = {.bytes = share_of(usable_bytes(), 1 - automatic_headroom)};
  }

  Plan result;
  try {
    result = remate::plan(graph, now, options);
  } catch (const BudgetError& error) {
    if (budget_.kind != Budget::Kind::smallest) throw;
    result = remate::plan(graph, {.bytes = error.smallest_budget()}, options);
  }
  bytes_ = result.budget_bytes;
  return result;
}

}  // namespace remate
