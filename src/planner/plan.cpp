// From a budget and options to a verified plan.
#include "remate/plan.hpp"

#include <fmt/format.h>

#include <cmath>

#include "graph/limits.hpp"
#include "graph/structure.hpp"
#include "graph/text.hpp"
#include "planner/refusal.hpp"
#include "schedule/simulate.hpp"
#include "search/search.hpp"

namespace remate {

Plan plan(const Graph& graph, const Budget& budget, const PlanOptions& options) {
  if (options.solver != "auto") throw InputError("unknown solver " + quote(options.solver));
  if (budget.kind == Budget::Kind::automatic) throw InputError("budget 'auto' needs a front end");
  Workers workers(options);
  validate(graph);
  const Steps plain = plain_steps(graph);
  const Bytes plain_peak = simulate(graph, plain).peak_bytes;
  const Problem problem = make_problem(graph);
  Bytes floor = problem.resident_bytes;
  for (const OpId op : plain) floor = std::max(floor, least_memory(problem, op));
  const auto finish = [&](const Steps& steps, Bytes bytes) {
    return verify(graph, {.steps = steps, .budget_bytes = bytes, .solver = options.solver});
  };
  const bool smallest = budget.kind == Budget::Kind::smallest;
  Bytes bytes = budget.kind == Budget::Kind::share ? budget.share * plain_peak : budget.bytes;
  if (!smallest && bytes >= plain_peak) return finish(plain, bytes);
  if (floor == plain_peak && smallest) return finish(plain, plain_peak);
  if (!smallest && bytes >= floor) {
    const Candidate found = search(problem, {.budget = bytes}, {plain}, options.seed, workers);
    if (found.peak_bytes <= bytes) return finish(found.steps, bytes);
  }
  workers.begin_phase(0.5, Workers::TimeLimit::ignored);
  const Candidate lowest =
      search(with_structural_costs(problem), {.peak_bound = floor}, {plain}, 0, workers);
  if (smallest) bytes = lowest.peak_bytes;
  if (bytes < lowest.peak_bytes) {
    throw refuse_budget(graph, bytes, finish(lowest.steps, 0), bytes < floor);
  }
  workers.begin_phase(1, Workers::TimeLimit::heeded);
  return finish(search(problem, {.budget = bytes}, {lowest.steps}, options.seed, workers).steps,
                bytes);
}

}  // namespace remate
