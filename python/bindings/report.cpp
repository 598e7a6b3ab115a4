// The methods of remate.Plan that show it.
#include "remate/report.hpp"

#include <nanobind/stl/filesystem.h>
#include <nanobind/stl/string.h>

#include "bindings.hpp"
#include "graph/text.hpp"
#include "report/page.hpp"
#include "report/peak.hpp"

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

std::string rasterise(const std::string& svg) {
  const nb::gil_scoped_acquire with_gil;
  const auto png = nb::cast<nb::bytes>(nb::module_::import_("remate._png").attr("rasterise")(svg));
  return {png.c_str(), png.size()};
}

ReportOptions options_for(const BoundPlan& plan, double time_limit) {
  return {time_limit, plan.measured_bytes, interruptible_options({}, 0).on_progress, rasterise};
}

}  // namespace

void bind_report(nb::module_& module, nb::class_<BoundPlan>& plan_class) {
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
  plan_class.def(
      "report",
      [](const BoundPlan& plan, const Path& path, double time_limit) {
        save_report(plan.its_graph(), plan, path, options_for(plan, time_limit));
      },
      "path"_a, nb::kw_only(), "time_limit"_a = default_seconds, without_gil,
      "Write one HTML page that shows the plan. `time_limit` is for its curve, as in `plot`.");
  plan_class.def(
      "save_trace",
      [](const BoundPlan& plan, const Path& path) { save_trace(plan.its_graph(), plan, path); },
      "path"_a, without_gil, "Write a Chrome trace of the planned step, which Perfetto opens.");
  plan_class.def("_repr_html_", [](const BoundPlan& plan) {
    return notebook_html(plan.graph.get(), plan, plan.measured_bytes);
  });

  module.def(
      "explain_exhaustion",
      [](const BoundPlan& plan) { return explain_exhaustion(plan.its_graph(), plan); }, "plan"_a);
}

}  // namespace remate::python
