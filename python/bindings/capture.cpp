// For the front ends: records in, instructions out.
#include <nanobind/stl/map.h>
#include <nanobind/stl/optional.h>
#include <nanobind/stl/string.h>
#include <nanobind/stl/string_view.h>
#include <nanobind/stl/tuple.h>
#include <nanobind/stl/vector.h>

#include "aten/rules.hpp"
#include "bindings.hpp"
#include "capture/builder.hpp"
#include "schedule/lower.hpp"
#include "schedule/simulate.hpp"
#include "schedule/windows.hpp"

namespace remate::python {
namespace {

using namespace nb::literals;
using Ids = std::vector<std::int32_t>;

void bind_records(nb::module_& module) {
  nb::enum_<Phase>(module, "Phase")
      .value("FORWARD", Phase::forward)
      .value("BACKWARD", Phase::backward)
      .value("UPDATE", Phase::update);
  nb::enum_<Effect>(module, "Effect")
      .value("NONE", Effect::none)
      .value("RANDOM", Effect::random)
      .value("FIRST", Effect::first)
      .value("ORDERED", Effect::ordered)
      .value("OUTSIDE", Effect::outside);
  nb::class_<ValueRecord>(module, "ValueRecord")
      .def(nb::init<std::vector<std::int64_t>, Bytes, std::optional<ValueId>>(), "shape"_a,
           "bytes"_a, "view_of"_a = nb::none());
  nb::class_<NodeRecord>(module, "NodeRecord")
      .def(nb::init<std::string, std::string, std::string, Phase, Ids, std::vector<ValueRecord>,
                    Ids, Ids, Effect, std::optional<double>, Bytes, Ids, bool>(),
           nb::kw_only(), "name"_a, "kind"_a, "layer"_a, "phase"_a, "inputs"_a, "outputs"_a,
           "writes"_a, "after"_a, "effect"_a, "seconds"_a.none(), "workspace"_a, "reusable"_a,
           "is_block"_a = false);
}

void bind_program(nb::module_& module) {
  nb::enum_<Instruction::Kind>(module, "InstructionKind")
      .value("RUN", Instruction::Kind::run)
      .value("COPY", Instruction::Kind::copy)
      .value("SAVE_RANDOM", Instruction::Kind::save_random)
      .value("RESTORE_RANDOM", Instruction::Kind::restore_random)
      .value("FREE", Instruction::Kind::free)
      .value("CUT", Instruction::Kind::cut);
  nb::class_<Instruction>(module, "Instruction")
      .def_ro("kind", &Instruction::kind)
      .def_ro("node", &Instruction::node)
      .def_ro("inputs", &Instruction::inputs)
      .def_ro("outputs", &Instruction::outputs)
      .def_ro("repeat", &Instruction::repeat)
      .def_ro("spent", &Instruction::spent)
      .def_ro("step", &Instruction::step);
  nb::class_<Program>(module, "Program")
      .def_ro("instructions", &Program::instructions)
      .def_ro("results", &Program::results)
      .def_ro("held_bytes", &Program::held_bytes);
}

}  // namespace

void bind_capture(nb::module_& module) {
  bind_records(module);
  bind_program(module);
  nb::class_<Capture>(module, "Capture")
      .def_prop_ro("graph", [](const Capture& capture) { return capture.graph; })
      .def(
          "lower",
          [](const Capture& capture, const BoundPlan& plan) { return lower(capture, plan.steps); },
          "plan"_a);
  nb::enum_<Rounding>(module, "Rounding")
      .value("NONE", Rounding::none)
      .value("CUDA", Rounding::cuda);
  module.def("block_bytes", &block_bytes, "bytes"_a, "rounding"_a);
  nb::class_<GraphBuilder>(module, "GraphBuilder")
      .def(nb::init<Rounding>(), "rounding"_a = Rounding::none)
      .def("add_resident", &GraphBuilder::add_resident, "name"_a, "value"_a)
      .def("add_node", &GraphBuilder::add_node, "record"_a)
      .def("build", &GraphBuilder::build, "name"_a, "results"_a, "kept"_a);
  module.def(
      "verify",
      [](const Graph& graph, const BoundPlan& plan) {
        return BoundPlan{verify(graph, plan), std::make_shared<const Graph>(graph)};
      },
      "graph"_a, "plan"_a);
  module.def(
      "follow",
      [](const Graph& graph, const BoundPlan& plan) {
        const Plan order{
            .steps = plan.steps, .budget_bytes = plan.budget_bytes, .solver = plan.solver};
        return BoundPlan{verify(graph, order), std::make_shared<const Graph>(graph)};
      },
      "graph"_a, "plan"_a, "The plan's steps and budget, on a graph of other sizes.");
  module.def(
      "memory_by_step",
      [](const BoundPlan& plan) {
        return simulate(plan.its_graph(), plan.steps, plan.offloading).memory;
      },
      "plan"_a);
  module.def(
      "window_starts",
      [](const BoundPlan& plan) { return window_starts(plan.its_graph(), plan.steps); }, "plan"_a);
  module.def(
      "op_costs",
      [](const Graph& graph) {
        std::vector<std::tuple<std::string, double, Bytes>> costs;
        for (const Op& op : graph.ops) {
          Bytes made = 0;
          for (const TensorId output : op.outputs) made += graph.tensors[output].bytes;
          costs.emplace_back(op.name, op.cost, made);
        }
        return costs;
      },
      "graph"_a, "Each op's name, cost and bytes of output.");
  module.def("aten_fillers", &aten_fillers);
  nb::class_<AtenRule>(module, "AtenRule")
      .def_ro("hides_statistics", &AtenRule::hides_statistics)
      .def_ro("decides", &AtenRule::decides)
      .def_ro("has_own_random_state", &AtenRule::has_own_random_state)
      .def_ro("hides_view", &AtenRule::hides_view)
      .def_ro("has_erratic_workspace", &AtenRule::has_erratic_workspace)
      .def_ro("reads_value", &AtenRule::reads_value)
      .def_ro("picks", &AtenRule::picks)
      .def_ro("only_allocates", &AtenRule::only_allocates);
  module.def(
      "is_pure_library", [](const std::string& name) { return is_pure_library(name); }, "name"_a);
  module.def("aten_rule", &aten_rule, "kind"_a);
}

}  // namespace remate::python
