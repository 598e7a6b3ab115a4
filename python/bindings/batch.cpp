// For the front ends: the search behind max_batch_size.
#include <nanobind/stl/map.h>
#include <nanobind/stl/optional.h>

#include "batch/search.hpp"
#include "bindings.hpp"

namespace remate::python {

using namespace nb::literals;

void bind_batch(nb::module_& module) {
  nb::class_<BatchLimit>(module, "BatchLimit")
      .def_ro("batch", &BatchLimit::batch)
      .def_ro("plain_batch", &BatchLimit::plain_batch)
      .def_ro("overhead", &BatchLimit::overhead);
  module.def(
      "largest_batch",
      [](const std::map<BatchSize, Graph>& graphs, Bytes budget, std::optional<double> max_overhead,
         std::optional<double> time_limit, std::uint64_t seed) {
        const BatchScaling scaling(graphs);
        const PlanOptions options = interruptible_options(time_limit, seed);
        const BatchLimit limit = largest_batch(scaling, budget, max_overhead, options);
        if (limit.batch == 0) refuse_one_sample(scaling, budget, options);
        return limit;
      },
      "graphs"_a, "budget_bytes"_a, "max_overhead"_a.none(), "time_limit"_a.none(), "seed"_a,
      nb::call_guard<nb::gil_scoped_release>());
}

}  // namespace remate::python
