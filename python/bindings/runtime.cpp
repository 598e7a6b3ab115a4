// For the front ends: budgets and memory as they stand while a model trains.
#include <nanobind/stl/function.h>
#include <nanobind/stl/optional.h>
#include <nanobind/stl/pair.h>
#include <nanobind/stl/shared_ptr.h>
#include <nanobind/stl/string.h>
#include <nanobind/stl/string_view.h>
#include <nanobind/stl/vector.h>

#include "bindings.hpp"
#include "graph/text.hpp"
#include "runtime/allocations.hpp"
#include "runtime/cache.hpp"
#include "runtime/heap.hpp"
#include "runtime/host_memory.hpp"
#include "runtime/step_planner.hpp"

namespace remate::python {

using namespace nb::literals;

void bind_runtime(nb::module_& module) {
  nb::class_<Revision>(module, "Revision").def_ro("is_of_same_step", &Revision::is_of_same_step);
  module.def(
      "smallest_plan",
      [](const std::shared_ptr<const Graph>& graph) {
        return BoundPlan{smallest_plan(*graph, interruptible_options({}, 0)), graph};
      },
      "graph"_a, nb::call_guard<nb::gil_scoped_release>());
  nb::class_<StepPlanner>(module, "StepPlanner")
      .def(
          "__init__",
          [](StepPlanner* self, nb::handle budget) { new (self) StepPlanner(to_budget(budget)); },
          "budget"_a.none())
      .def(
          "plan",
          [](StepPlanner& planner, const std::shared_ptr<const Graph>& graph,
             const StepPlanner::UsableBytes& usable_bytes, std::optional<double> time_limit,
             std::uint64_t seed, std::optional<BatchSize> batch_size,
             const std::optional<Revision>& revision) {
            const PlanOptions options = interruptible_options(time_limit, seed);
            return BoundPlan{planner.plan(*graph, usable_bytes, options, batch_size,
                                          revision.value_or(Revision{})),
                             graph};
          },
          "graph"_a, "usable_bytes"_a, "time_limit"_a.none(), "seed"_a, "batch_size"_a = nb::none(),
          "revision"_a = nb::none(), nb::call_guard<nb::gil_scoped_release>())
      .def(
          "choose",
          [](StepPlanner& planner, const std::shared_ptr<const Graph>& graph,
             const StepPlanner::UsableBytes& usable_bytes,
             const std::vector<std::vector<OpId>>& orders, bool is_revision) {
            return BoundPlan{planner.choose(*graph, usable_bytes, orders, is_revision), graph};
          },
          "graph"_a, "usable_bytes"_a, "orders"_a, "is_revision"_a = false)
      .def("known_bytes", &StepPlanner::known_bytes, "usable_bytes"_a)
      .def("set_plain_peak", &StepPlanner::set_plain_peak, "bytes"_a)
      .def_prop_ro("searches", &StepPlanner::searches);
  module.def("read_cache", &read_cache, "key"_a);
  module.def("write_cache", &write_cache, "key"_a, "value"_a);

  nb::class_<Usage>(module, "Usage")
      .def_ro("peak_bytes", &Usage::peak_bytes)
      .def_ro("kept_bytes", &Usage::kept_bytes)
      .def_ro("levels", &Usage::levels);
  module.def(
      "replay_allocations",
      [](const std::vector<std::pair<std::uint64_t, Bytes>>& pairs) {
        std::vector<AllocatorEvent> events;
        events.reserve(pairs.size());
        for (const auto& [address, bytes] : pairs) events.push_back({address, bytes});
        return replay_allocations(events);
      },
      "events"_a);

  module.def("automatic_budget", &automatic_budget, "usable_bytes"_a);
  module.def("free_host_bytes", [] { return free_host_bytes(); });
  module.def(
      "begin_heap_watch",
      [](const BoundPlan* plan) {
        plan != nullptr ? begin_heap_watch(*plan) : begin_heap_watch({});
      },
      "plan"_a.none());
  module.def("watch_heap", &watch_heap, "allocated"_a);
  module.def("leave_heap_alone", &leave_heap_alone, "leaves"_a);
  module.def("note_moved_out", &note_moved_out, "bytes"_a, "was_resident"_a);
  module.def("trim_heap", &trim_heap);
  module.def("fit_heap_to", &fit_heap_to, "step_bytes"_a);
  module.def(
      "parse_size",
      [](nb::handle size) {
        const Budget parsed = to_budget(size);
        if (parsed.kind != Budget::Kind::bytes) throw InputError("write bytes, or 500MB, or 1GiB");
        return parsed.bytes;
      },
      "size"_a);
  module.def("format_bytes", &format_bytes, "bytes"_a);
}

}  // namespace remate::python
