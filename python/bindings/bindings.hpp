// The parts of remate._core, one file each.
#pragma once

#include <nanobind/nanobind.h>

#include <cstdint>
#include <memory>
#include <optional>
#include <vector>

#include "remate/plan.hpp"

namespace remate::python {

namespace nb = nanobind;

// remate.Plan: a plan that remembers its graph, so that it can show itself.
struct BoundPlan : Plan {
  std::shared_ptr<const Graph> graph;  // null if the plan was loaded without its graph
  std::vector<Bytes> measured_bytes;   // from a profile

  const Graph& its_graph() const;  // throws InputError if there is none
};

void bind_errors(nb::module_& module);
void bind_graph(nb::module_& module);
void bind_plan(nb::module_& module);
void bind_report(nb::module_& module, nb::class_<BoundPlan>& plan_class);
void bind_profile(nb::module_& module);
void bind_batch(nb::module_& module);
void bind_estimate(nb::module_& module);
void bind_capture(nb::module_& module);
void bind_runtime(nb::module_& module);
void bind_torch(nb::module_& module);

// Converts a number of bytes, or any spelling of a budget.
Budget to_budget(nb::handle budget);

// Options under which planning, with the GIL released, stops on Ctrl-C.
PlanOptions interruptible_options(std::optional<double> time_limit, std::uint64_t seed);

}  // namespace remate::python
