// remate.Estimate, and the rules that the front ends make one with.
#include "report/estimate.hpp"

#include <nanobind/stl/function.h>
#include <nanobind/stl/optional.h>
#include <nanobind/stl/pair.h>
#include <nanobind/stl/string.h>
#include <nanobind/stl/string_view.h>
#include <nanobind/stl/vector.h>

#include "aten/workspace.hpp"
#include "batch/largest.hpp"
#include "bindings.hpp"
#include "capture/costs.hpp"

namespace remate::python {
namespace {

using namespace nb::literals;
using Records = std::vector<ValueRecord>;

nb::typed<nb::dict, nb::str, int> by_name(const RoleBytes& bytes) {
  nb::typed<nb::dict, nb::str, int> named;
  for (std::size_t role = 0; role < role_count; ++role) {
    named[std::string(role_names.at(role)).c_str()] = bytes.at(role);
  }
  return named;
}

PlanOfGraph with_graph(const BoundPlan& plan) {
  return {plan.its_graph(), plan};
}

}  // namespace

void bind_estimate(nb::module_& module) {
  nb::class_<Estimate>(module, "Estimate", "What `estimate` found. Sizes are in bytes.")
      .def(
          "__init__",
          [](Estimate* self, const std::string& device, Bytes budget, const BoundPlan& plain,
             const BoundPlan& smallest, const BoundPlan* within) {
            new (self) Estimate(make_estimate(
                device, budget, with_graph(plain), with_graph(smallest),
                within != nullptr ? std::optional(with_graph(*within)) : std::nullopt));
          },
          "device"_a, "budget"_a, "plain"_a, "smallest"_a, "within"_a.none())
      .def_ro("device", &Estimate::device)
      .def_ro("budget", &Estimate::budget)
      .def_ro("fits", &Estimate::fits)
      .def_ro("smallest_budget", &Estimate::smallest_budget)
      .def_ro("plain_peak", &Estimate::plain_peak, "Of the step without Remate.")
      .def_ro("peak", &Estimate::peak, "Of the plan within the budget, or else of the smallest.")
      .def_ro("slowdown", &Estimate::slowdown, "That plan's time / the plain step's - 1.")
      .def_prop_ro(
          "by_owner", [](const Estimate& self) { return by_name(self.by_owner); },
          "What makes up `peak`.")
      .def_prop_ro(
          "plain_by_owner", [](const Estimate& self) { return by_name(self.plain_by_owner); },
          "What makes up `plain_peak`.")
      .def("__repr__", [](const Estimate& self) { return estimate_table(self); });
  module.def("estimate_table", &estimate_table, "estimate"_a, "more"_a);
  module.def(
      "budget_bytes",
      [](nb::handle budget, Bytes plain_peak, Bytes smallest) {
        return budget_bytes(to_budget(budget), plain_peak, smallest);
      },
      "budget"_a, "plain_peak"_a, "smallest_budget"_a);
  module.def(
      "largest_within",
      [](Bytes budget, std::int64_t size, Bytes bytes, std::int64_t most,
         const std::function<Bytes(std::int64_t)>& bytes_at) {
        return largest_within(budget, {size, bytes}, most, bytes_at);
      },
      "budget"_a, "size"_a, "bytes"_a, "most"_a, "bytes_at"_a);
  module.def(
      "count_flops",
      [](std::string_view kind, const Records& inputs, const Records& outputs) {
        return count_flops(kind, inputs, outputs);
      },
      "kind"_a, "inputs"_a, "outputs"_a);
  module.def(
      "estimate_seconds",
      [](std::string_view kind, const Records& inputs, const Records& outputs, int cpu_threads) {
        return estimate_seconds(kind, inputs, outputs, cpu_threads);
      },
      "kind"_a, "inputs"_a, "outputs"_a, "cpu_threads"_a);
  nb::class_<Operand>(module, "Operand")
      .def(nb::init<std::vector<std::int64_t>, std::int64_t, Bytes, bool, bool>(), "strides"_a,
           "elements"_a, "item_bytes"_a, "is_floating"_a, "is_contiguous"_a);
  nb::class_<AtenCall>(module, "AtenCall")
      .def(nb::init<std::string, bool, bool, std::vector<Operand>, Bytes>(), nb::kw_only(),
           "kind"_a, "is_pointwise"_a, "is_reduction"_a, "inputs"_a, "made_bytes"_a);
  module.def("assumed_workspace", &assumed_workspace, "call"_a, "cpu_threads"_a, "has_bfloat16"_a);
}

}  // namespace remate::python
