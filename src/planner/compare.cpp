#include "planner/compare.hpp"

#include <algorithm>
#include <chrono>

#include "baselines/names.hpp"
#include "planner/planner.hpp"

namespace remate {
namespace {

std::vector<Contender> list_contenders(std::span<const std::string> names, bool has_keep_list) {
  for (const std::string& name : names) find_solver(name);
  std::vector<Contender> contenders;
  for (const Solver& solver : solvers()) {
    const std::string name(solver.name);
    const bool by_default = name == "keep" ? has_keep_list : names.empty();
    if (!by_default && std::ranges::count(names, name) == 0) continue;
    if (name.starts_with("chen-")) {
      contenders.push_back({.solver = name, .candidates = "articulation"});
      contenders.push_back({.solver = name, .candidates = "linear"});
    } else {
      contenders.push_back({.solver = name});
    }
  }
  return contenders;
}

void enter(const Graph& graph, Bytes budget, const PlanOptions& options, Contender& contender) {
  Planner planner(graph, options);
  try {
    contender.plan = planner.plan(budget);
    contender.status = "fits";
  } catch (const BudgetError& error) {
    contender.status = error.proven_impossible() ? "impossible" : "none found";
    if (find_solver(options.solver).method != Solver::Method::rule) return;
    contender.plan = planner.smallest();
    contender.status = "over budget";
  }
}

}  // namespace

Comparison compare(const Graph& graph, const Budget& budget, std::span<const std::string> names,
                   const PlanOptions& options) {
  Comparison comparison{.contenders = list_contenders(names, !options.keep.empty())};
  tensors_named(graph, options.keep);  // a wrong name is an error before any solver runs
  PlanOptions shared = options;
  shared.solver = "auto";
  shared.keep.clear();
  Planner planner(graph, shared);
  comparison.budget_bytes = planner.resolve(budget);
  comparison.plain_peak_bytes = planner.plain_peak_bytes();

  for (Contender& contender : comparison.contenders) {
    PlanOptions own = shared;
    own.solver = contender.solver;
    own.prove = options.prove && &contender == comparison.contenders.data();  // one bound for all
    if (contender.solver == "keep") own.keep = options.keep;
    if (!contender.candidates.empty()) own.candidates = parse_candidates(contender.candidates);
    const auto start = std::chrono::steady_clock::now();
    try {
      enter(graph, comparison.budget_bytes, own, contender);
    } catch (const InputError& error) {
      contender.status = "refused";
      contender.reason = error.what();
    }
    contender.seconds =
        std::chrono::duration<double>(std::chrono::steady_clock::now() - start).count();
  }
  return comparison;
}

}  // namespace remate
