// The methods of remate.Plan that show it.
#include "remate/report.hpp"

#include <nanobind/stl/filesystem.h>
#include <nanobind/stl/string.h>

#include "bindings.hpp"
#include "graph/text.hpp"

namespace remate::python {
namespace {

using namespace nb::literals;
using Path = std::filesystem::path;

Plot parse_plot(const std::string& kind) {
  if (kind == "memory") return Plot::memory;
  if (kind == "schedule") return Plot::schedule;
  if (kind == "curve") return Plot::curve;
  throw InputError("kind must be 'memory', 'schedule' or 'curve', not " + quote(kind));
}

ReportOptions options_for(const BoundPlan& plan, double time_limit) {
  return {time_limit, plan.measured_bytes, interruptible_options({}, 0).on_progress};
}

}  // namespace

void bind_report(nb::class_<BoundPlan>& plan_class) {
  const nb::call_guard<nb::gil_scoped_release> without_gil;
  const double default_seconds = ReportOptions{}.time_limit;
  plan_class.def(
      "plot",
      [](const BoundPlan& plan, const Path& path, const std::string& kind, double time_limit) {
        save_plot(plan.its_graph(), plan, parse_plot(kind), path, options_for(plan, time_limit));
      },
      "path"_a, "kind"_a = "memory", nb::kw_only(), "time_limit"_a = default_seconds, without_gil,
      "Save the 'memory', 'schedule' or 'curve' picture as .svg or .png.\n\n"
      "The curve plans other budgets, for about `time_limit` seconds in all.");
}

}  // namespace remate::python
