#include "runtime/step_planner.hpp"

#include <fmt/format.h>

#include <algorithm>
#include <bit>
#include <cmath>
#include <utility>

#include "batch/search.hpp"
#include "graph/formats.hpp"
#include "graph/hash.hpp"
#include "offload/placement.hpp"
#include "planner/planner.hpp"
#include "planner/refusal.hpp"
#include "runtime/cache.hpp"

namespace remate {
namespace {

// The share that "auto" leaves for rounding, fragmentation and memory that kernels take elsewhere.
constexpr double automatic_headroom = 0.15;
// Free memory differs from run to run, so "auto" accepts a cached plan whose budget was at least
// this share of the current one.
constexpr double similar_budget = 0.9;
constexpr std::size_t most_orders = 64;

Bytes share_of(Bytes bytes, double share) {
  return std::max<Bytes>(1, static_cast<Bytes>(std::min(0x1p60, share * bytes)));
}

// Makes the error, with what would help besides a larger budget. A budget given as a share shrinks
// with the batch, so it gets no such advice.
BudgetError refusal(const Graph& graph, Bytes budget, const Plan& smallest, bool proven,
                    bool is_share, std::optional<BatchSize> batch) {
  if (is_share) return refuse_budget(graph, budget, smallest, proven, "");
  if (!batch || graph.bandwidth) return refuse_budget(graph, budget, smallest, proven);
  const BatchSize fitting = advise_smaller_batch(graph, *batch, smallest, budget);
  const BudgetError error =
      refuse_budget(graph, budget, smallest, proven,
                    fitting > 0 ? "a smaller batch" : "a smaller model, optimizer state or sample");
  std::string message = error.what();
  if (fitting > 0) {
    message +=
        fmt::format(" The largest batch that would fit is about {}, not {}.", fitting, *batch);
  } else if (*batch > 1 && least_for_one_sample(graph, *batch) > budget) {
    message += " Not even a batch of 1 would fit.";
  }
  return {message, error.smallest_budget(), proven};
}

// Returns the order as a plan of this graph, or nothing if it is not valid there.
std::optional<Plan> follow(const Graph& graph, const std::vector<OpId>& order, Bytes budget) {
  if (order.size() < graph.ops.size()) return std::nullopt;
  try {
    return plan_with_moves(graph, order, budget);
  } catch (const InvalidPlan&) {
    return std::nullopt;
  }
}

template <typename Orders>
std::optional<Plan> cheapest_within(const Graph& graph, const Orders& orders, Bytes budget) {
  std::optional<Plan> best;
  for (const std::vector<OpId>& order : orders) {
    std::optional<Plan> plan = follow(graph, order, budget);
    if (plan && plan->peak_bytes <= budget && (!best || plan->cost < best->cost)) best = plan;
  }
  if (best) best->budget_bytes = budget;
  return best;
}

// The key omits the device, the threads and the framework, since the measured costs reflect them.
std::string cache_key(const Graph& graph, const Budget& budget, const PlanOptions& options) {
  Hash costs;
  for (const Op& op : graph.ops) costs.add(std::bit_cast<std::int64_t>(op.cost));
  // A bandwidth differs a little each time that it is measured, so only its scale counts.
  if (graph.bandwidth) costs.add(std::ilogb(graph.bandwidth->store) / 2);
  return fmt::format("plan {} {} {} {} {} {}", fingerprint(graph), costs.hex(),
                     static_cast<int>(budget.kind), budget.bytes, options.seed,
                     options.time_limit.value_or(0));
}

std::optional<Plan> cached_plan(const Graph& graph, const std::string& key) {
  const std::optional<std::string> text = read_cache(key);
  try {
    return text ? std::optional(verify(graph, parse_plan(*text))) : std::nullopt;
  } catch (const Error&) {
    return std::nullopt;
  }
}

}  // namespace

Bytes automatic_budget(Bytes usable_bytes) {
  return share_of(usable_bytes, 1 - automatic_headroom);
}

Plan smallest_plan(const Graph& graph, const PlanOptions& options) {
  const std::string key = "smallest " + fingerprint(graph);
  std::optional<Plan> plan = cached_plan(graph, key);
  if (!plan) {
    plan = Planner(graph, options).smallest();
    write_cache(key, to_json(*plan));
  }
  plan->budget_bytes = plan->peak_bytes;
  return *plan;
}

// Returns the budget for this graph in bytes, or "min" if no plan has fixed its bytes yet.
Budget StepPlanner::budget_for(const Graph& graph, const UsableBytes& usable_bytes,
                               bool is_revision) const {
  if (budget_.kind == Budget::Kind::share && !(is_revision && bytes_ > 0)) {
    // A tape's graph with moves has room for forward that the plain step does not need.
    const Bytes own = graph.bandwidth && plain_peak_ > 0 ? 0 : Planner(graph, {}).resolve(budget_);
    return {.bytes = std::max({bytes_, own, share_of(plain_peak_, budget_.share)})};
  }
  if (bytes_ > 0) return {.bytes = bytes_};
  if (budget_.kind == Budget::Kind::automatic) return {.bytes = automatic_budget(usable_bytes())};
  return budget_;
}

Bytes StepPlanner::known_bytes(const UsableBytes& usable_bytes) const {
  if (bytes_ > 0 || budget_.kind == Budget::Kind::bytes) return std::max(bytes_, budget_.bytes);
  return budget_.kind == Budget::Kind::automatic ? automatic_budget(usable_bytes()) : 0;
}

Plan StepPlanner::recall_or_search(const Graph& graph, const Budget& budget,
                                   const PlanOptions& options, Planner& planner,
                                   bool is_tentative) {
  if (planner.plain_peak_bytes() <= budget.bytes) return planner.plan(budget.bytes);
  if (std::optional<Plan> reused = cheapest_within(graph, orders_, budget.bytes)) return *reused;

  const bool is_automatic = budget_.kind == Budget::Kind::automatic;
  const std::string key = cache_key(graph, is_automatic ? budget_ : budget, options);
  std::optional<Plan> plan = cached_plan(graph, key);
  if (plan && is_automatic) {
    const bool serves = plan->peak_bytes <= budget.bytes &&
                        plan->budget_bytes >= share_of(budget.bytes, similar_budget);
    if (plan->budget_bytes < budget.bytes) plan->overhead_bound = 0;
    plan->budget_bytes = budget.bytes;
    if (!serves) plan.reset();
  }
  if (!plan) {
    ++searches_;
    plan = planner.plan(planner.resolve(budget), {}, is_tentative);
    write_cache(key, to_json(*plan));
  }
  orders_.push_back(plan->steps);
  if (orders_.size() > most_orders) orders_.pop_front();
  return *plan;
}

Plan StepPlanner::plan(const Graph& graph, const UsableBytes& usable_bytes,
                       const PlanOptions& options, std::optional<BatchSize> batch_size,
                       const Revision& revision) {
  Budget now = budget_for(graph, usable_bytes, revision.is_of_same_step);
  if (revision.is_tentative && now.kind == Budget::Kind::smallest) {
    throw BudgetError("there is no budget yet", 0);
  }
  Planner planner(graph, options);
  if (revision.smallest) {
    planner.set_smallest(*revision.smallest);
    now = {.bytes = planner.resolve(now)};
  }
  Plan result;
  try {
    result = recall_or_search(graph, now, options, planner, revision.is_tentative);
  } catch (const BudgetError& error) {
    if (revision.is_tentative) throw;
    if (budget_.kind != Budget::Kind::smallest) {
      throw refusal(graph, now.bytes, planner.smallest(), error.proven_impossible(),
                    budget_.kind == Budget::Kind::share, batch_size);
    }
    result = recall_or_search(graph, {.bytes = error.smallest_budget()}, options, planner, false);
  }
  const bool is_first = std::exchange(bytes_, result.budget_bytes) == 0;
  if (is_first && budget_.kind == Budget::Kind::automatic && searches_ > 0) {
    // The search's threads have left stacks and heaps, which a limit on address space counts.
    const Bytes left = automatic_budget(usable_bytes());
    if (left < share_of(result.peak_bytes, 1 - automatic_headroom / 4)) {
      bytes_ = left;
      return plan(graph, usable_bytes, options, batch_size,
                  {true, revision.is_tentative, revision.smallest});
    }
  }
  return result;
}

Plan StepPlanner::choose(const Graph& graph, const UsableBytes& usable_bytes,
                         const std::vector<std::vector<OpId>>& orders, bool is_revision) {
  std::optional<Plan> smallest;
  for (const std::vector<OpId>& order : orders) {
    const Plan plan = plan_with_moves(graph, order, 0);
    if (!smallest || plan.peak_bytes < smallest->peak_bytes) smallest = plan;
  }
  if (!smallest) throw InputError("there is no order to choose from");
  Bytes budget = budget_for(graph, usable_bytes, is_revision).bytes;
  if (budget_.kind == Budget::Kind::smallest) budget = std::max(budget, smallest->peak_bytes);
  const std::optional<Plan> best = cheapest_within(graph, orders, budget);
  if (!best) throw refuse_budget(graph, budget, *smallest, false);
  bytes_ = budget;
  return *best;
}

}  // namespace remate
