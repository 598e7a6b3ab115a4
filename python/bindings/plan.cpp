// remate.Plan and remate.plan.
#include <nanobind/stl/filesystem.h>
#include <nanobind/stl/optional.h>
#include <nanobind/stl/shared_ptr.h>
#include <nanobind/stl/string.h>
#include <nanobind/stl/tuple.h>
#include <nanobind/stl/vector.h>

#include "bindings.hpp"
#include "graph/formats.hpp"
#include "planner/solvers.hpp"
#include "report/table.hpp"

namespace remate::python {

namespace {

using namespace nb::literals;
using SharedGraph = std::shared_ptr<const Graph>;
using PlanState = std::tuple<std::string, std::optional<SharedGraph>, std::vector<Bytes>>;

BoundPlan load(const std::filesystem::path& path, const SharedGraph& graph) {
  return {graph ? verify(*graph, load_plan(path)) : load_plan(path), graph};
}

}  // namespace

const Graph& BoundPlan::its_graph() const {
  if (graph) return *graph;
  throw InputError("this plan was loaded without its graph: use Plan.load(path, graph)");
}

Budget to_budget(nb::handle budget) {
  return parse_budget(nb::str(budget).c_str());
}

PlanOptions interruptible_options(std::optional<double> time_limit, std::uint64_t seed) {
  PlanOptions options{.time_limit = time_limit, .seed = seed};
  options.on_progress = [](const Progress& /*progress*/) {
    const nb::gil_scoped_acquire gil;
    if (PyErr_CheckSignals() != 0) throw nb::python_error();
  };
  return options;
}

void bind_plan(nb::module_& module) {
  nb::class_<BoundPlan> plan_class(module, "Plan",
                                   "The order in which to run a graph's ops, with repeats.");
  plan_class
      .def_static(
          "load", &load, "path"_a, "graph"_a = nb::none(),
          "Read a plan file, gzipped or not. With its graph it is verified, and can be drawn.")
      .def(
          "save",
          [](const BoundPlan& plan, const std::filesystem::path& path) { save_plan(plan, path); },
          "path"_a, "Write a plan file. A name that ends in .gz is gzipped.")
      .def_ro("steps", &Plan::steps, "Op indices; an op that is recomputed appears again.")
      .def_ro("budget_bytes", &Plan::budget_bytes)
      .def_ro("peak_bytes", &Plan::peak_bytes)
      .def_ro("plain_peak_bytes", &Plan::plain_peak_bytes)
      .def_ro("resident_bytes", &Plan::resident_bytes)
      .def_ro("stored_bytes", &Plan::stored_bytes, "What each step writes to the offload place.")
      .def_ro("loaded_bytes", &Plan::loaded_bytes, "What each step reads from there.")
      .def_ro("cost", &Plan::cost)
      .def_ro("overhead", &Plan::overhead, "cost / plain cost - 1.")
      .def_ro("overhead_bound", &Plan::overhead_bound,
              "No valid plan within the budget has a lower overhead.")
      .def_ro("solver", &Plan::solver)
      .def_ro("gap", &Plan::gap,
              "From 'milp': the share of the cost that a staged plan may yet save.")
      .def("__getstate__",
           [](const BoundPlan& plan) {
             return PlanState(to_json(plan), plan.graph, plan.measured_bytes);
           })
      .def("__setstate__",
           [](BoundPlan& plan, const PlanState& state) {
             const auto& [text, graph, measured] = state;
             new (&plan) BoundPlan{parse_plan(text), graph.value_or(nullptr), measured};
           })
      .def("__repr__", [](const BoundPlan& plan) { return plan_table(plan); });
  bind_report(module, plan_class);

  module.def(
      "plan",
      [](const SharedGraph& graph, nb::handle budget, const std::string& solver,
         std::optional<double> time_limit, std::uint64_t seed, int threads, bool prove,
         const std::optional<std::string>& candidates, std::optional<Bytes> segment_bytes,
         std::optional<int> snapshots, const std::optional<std::vector<std::string>>& keep,
         std::optional<double> threshold, bool random_rounding) {
        const Budget parsed =
            budget.is_none() ? Budget{.kind = Budget::Kind::none} : to_budget(budget);
        PlanOptions options = interruptible_options(time_limit, seed);
        options.solver = solver;
        options.threads = threads;
        options.prove = prove;
        if (candidates) options.candidates = parse_candidates(*candidates);
        options.segment_bytes = segment_bytes;
        options.snapshots = snapshots;
        if (keep) options.keep = *keep;
        options.threshold = threshold;
        options.random_rounding = random_rounding;
        const nb::gil_scoped_release without_gil;
        return BoundPlan{plan(*graph, parsed, options), graph};
      },
      "graph"_a, "budget"_a = nb::none(), nb::kw_only(), "solver"_a = "auto",
      "time_limit"_a = nb::none(), "seed"_a = 0, "threads"_a = 0, "prove"_a = false,
      "candidates"_a = nb::none(), "segment_bytes"_a = nb::none(), "snapshots"_a = nb::none(),
      "keep"_a = nb::none(), "threshold"_a = nb::none(), "random_rounding"_a = false,
      nb::sig("def plan(graph: Graph, budget: int | float | str | None = None, *, "
              "solver: str = 'auto', time_limit: float | None = None, seed: int = 0, "
              "threads: int = 0, prove: bool = False, candidates: str | None = None, "
              "segment_bytes: int | None = None, snapshots: int | None = None, "
              "keep: collections.abc.Sequence[str] | None = None, "
              "threshold: float | None = None, random_rounding: bool = False) -> Plan"),
      R"(Plan a graph within a budget.

Args:
    graph: From `Graph.load`, or from a front end's `capture`.
    budget: Bytes, a size such as "8GiB", a share such as "50%", or "min". A classic rule such
        as "chen-sqrt" needs none.
    solver: One of those in docs/solvers.md.
    time_limit: The seconds after which the best plan so far is taken.
    seed: The same seed gives the same plan, unless the time limit cuts in.
    threads: At most so many, or with 0 all cores. It does not change the plan.
    prove: True works out a tighter `overhead_bound`.
    candidates, segment_bytes, snapshots, keep, threshold, random_rounding: Each belongs to
        one or two solvers.

Raises:
    BudgetError: If no plan is found. Its `smallest_budget` works.
    ValueError: For an unknown solver or budget.

Example:
    >>> plan = remate.plan(graph, "70%")
    >>> plan.save("plan.json")
)");

  module.def(
      "plan_table",
      [](const BoundPlan& plan, const std::string& baseline) { return plan_table(plan, baseline); },
      "plan"_a, "baseline"_a);
}

}  // namespace remate::python
