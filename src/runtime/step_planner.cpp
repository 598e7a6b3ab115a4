#include "runtime/step_planner.hpp"

#include <fmt/format.h>

#include <algorithm>

#include "batch/search.hpp"
#include "graph/structure.hpp"
#include "planner/planner.hpp"
#include "schedule/simulate.hpp"

namespace remate {
namespace {

// For the allocator's rounding and fragmentation, and memory that kernels take from elsewhere.
constexpr double automatic_headroom = 0.15;

Bytes share_of(Bytes bytes, double share) {
  return std::max<Bytes>(1, static_cast<Bytes>(std::min(0x1p60, share * bytes)));
}

BudgetError with_batch_advice(const BudgetError& error, BatchSize largest, BatchSize batch_size) {
  const std::string advice =
      largest == 0 ? "Not even a batch of 1 would fit."
                   : fmt::format("The largest batch that would fit is about {}, not {}.", largest,
                                 batch_size);
  return {fmt::format("{} {}", error.what(), advice), error.smallest_budget(),
          error.proven_impossible()};
}

}  // namespace

Bytes automatic_budget(Bytes usable_bytes) {
  return share_of(usable_bytes, 1 - automatic_headroom);
}

Plan StepPlanner::plan(const Graph& graph, const UsableBytes& usable_bytes,
                       const PlanOptions& options, std::optional<BatchSize> batch_size) {
  Budget now = budget_;
  if (budget_.kind == Budget::Kind::share) {
    const Bytes plain_peak = simulate(graph, plain_steps(graph)).peak_bytes;
    if (share_of(plain_peak, budget_.share) <= bytes_) now = {.bytes = bytes_};
  } else if (bytes_ > 0) {
    now = {.bytes = bytes_};
  } else if (budget_.kind == Budget::Kind::automatic) {
    now = {.bytes = automatic_budget(usable_bytes())};
  }

  Planner planner(graph, options);
  Plan result;
  try {
    result = planner.plan(planner.resolve(now));
  } catch (const BudgetError& error) {
    // A share shrinks with the batch, so there a smaller one is no help.
    const bool is_fixed =
        budget_.kind == Budget::Kind::bytes || budget_.kind == Budget::Kind::automatic;
    if (is_fixed && batch_size && *batch_size > 1) {
      const BatchLimit limit =
          estimate_largest_batch(graph, *batch_size, planner.smallest(), now.bytes);
      throw with_batch_advice(error, limit.batch, *batch_size);
    }
    if (budget_.kind != Budget::Kind::smallest) throw;
    result = remate::plan(graph, {.bytes = error.smallest_budget()}, options);
  }
  bytes_ = result.budget_bytes;
  return result;
}

}  // namespace remate
