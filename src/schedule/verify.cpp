#include <fmt/format.h>

#include <algorithm>

#include "graph/structure.hpp"
#include "graph/text.hpp"
#include "remate/plan.hpp"
#include "schedule/simulate.hpp"

namespace remate {

Plan verify(const Graph& graph, const Plan& plan) {
  validate(graph);
  Plan checked = plan;
  checked.graph_fingerprint = fingerprint(graph);
  if (!plan.graph_fingerprint.empty() && plan.graph_fingerprint != checked.graph_fingerprint) {
    throw InputError(fmt::format("the plan was made for another graph: fingerprint {}, not {}",
                                 quote(plan.graph_fingerprint), quote(checked.graph_fingerprint)));
  }

  const Simulation planned = simulate(graph, plan.steps, plan.offloading);
  const auto must_hold = [&](Bytes limit, std::string_view what) {
    if (limit == 0 || planned.peak_bytes <= limit) return;
    throw InvalidPlan(fmt::format("the plan peaks at {} bytes in step {}, over its {} of {} bytes",
                                  planned.peak_bytes, planned.peak_step, what, limit));
  };
  must_hold(plan.budget_bytes, "budget");
  must_hold(plan.peak_bytes, "stated peak");

  const Simulation plain = simulate(graph, plain_steps(graph));
  checked.peak_bytes = planned.peak_bytes;
  checked.cost = planned.cost;
  // The same ops in another order may sum to a slightly different cost.
  const bool does_more = plan.steps.size() > graph.ops.size() || !plan.offloading.empty();
  checked.overhead = does_more && plain.cost > 0 ? std::max(0.0, planned.cost / plain.cost - 1) : 0;
  checked.stored_bytes = planned.stored_bytes;
  checked.loaded_bytes = planned.loaded_bytes;
  checked.resident_bytes = plain.resident_bytes;
  checked.plain_peak_bytes = plain.peak_bytes;
  return checked;
}

}  // namespace remate
