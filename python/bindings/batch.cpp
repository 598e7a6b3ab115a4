// For the front ends: the search behind max_batch_size, and bounds on the shapes of batches.
#include <nanobind/stl/map.h>
#include <nanobind/stl/optional.h>
#include <nanobind/stl/vector.h>

#include "batch/family.hpp"
#include "batch/inferred.hpp"
#include "batch/search.hpp"
#include "bindings.hpp"

namespace remate::python {

using namespace nb::literals;

void bind_batch(nb::module_& module) {
  module.def("covers", &covers, "bound"_a, "shapes"_a);
  module.def("largest_unfolding", &largest_unfolding, "positions"_a, "patch"_a, "channels"_a,
             "item_bytes"_a);
  nb::class_<ShapeHistory>(module, "ShapeHistory")
      .def(nb::init<>())
      .def("add", &ShapeHistory::add, "shapes"_a)
      .def("bound", &ShapeHistory::bound, "growth"_a);
  nb::class_<InferredSizes>(module, "InferredSizes")
      .def(nb::init<BatchShapes, std::vector<std::int64_t>>(), "bound"_a, "sizes_at_bound"_a)
      .def("are_known_to_fit", &InferredSizes::are_known_to_fit, "shapes"_a)
      .def("add", &InferredSizes::add, "shapes"_a, "sizes"_a);
  nb::class_<BatchLimit>(module, "BatchLimit")
      .def_ro("batch", &BatchLimit::batch)
      .def_ro("plain_batch", &BatchLimit::plain_batch)
      .def_ro("overhead", &BatchLimit::overhead);
  module.def("resize_probed", &resize_probed, "probed"_a, "before"_a, "after"_a, "factor"_a);
  module.def(
      "largest_batch",
      [](std::map<BatchSize, Graph> graphs, Bytes set_aside, Bytes budget,
         std::optional<double> max_overhead, std::optional<double> time_limit, std::uint64_t seed) {
        for (auto& each : graphs) each.second.tensors.push_back({"bookkeeping", set_aside});
        return safe_largest_batch(BatchScaling(graphs), budget, max_overhead,
                                  interruptible_options(time_limit, seed));
      },
      "graphs"_a, "set_aside"_a, "budget_bytes"_a, "max_overhead"_a.none(), "time_limit"_a.none(),
      "seed"_a, nb::call_guard<nb::gil_scoped_release>());
}

}  // namespace remate::python
