// remate.Profile, and how the front ends make one.
#include "profile/profile.hpp"

#include <fmt/format.h>
#include <nanobind/stl/filesystem.h>
#include <nanobind/stl/optional.h>
#include <nanobind/stl/string.h>
#include <nanobind/stl/vector.h>

#include "bindings.hpp"
#include "graph/file_io.hpp"
#include "graph/text.hpp"
#include "profile/output.hpp"
#include "report/table.hpp"

namespace remate::python {
namespace {

using namespace nb::literals;

struct BoundProfile : Profile {
  std::optional<BoundPlan> plan;
};

BoundProfile profile_plan(const BoundPlan& followed, const std::vector<std::vector<double>>& runs,
                          const std::vector<Bytes>& memory_bytes,
                          std::optional<std::int64_t> batch_size) {
  const Graph& probed = followed.its_graph();
  BoundProfile profile{
      make_profile(probed.name, plan_records(probed, followed, runs, memory_bytes), batch_size)};
  const auto graph = std::make_shared<Graph>(with_measured_costs(probed, profile));
  Plan plan = verify(*graph, followed);
  plan.overhead_bound = 0;  // the bound was proven for other costs
  plan.gap.reset();
  profile.plan = {plan, graph, memory_bytes};
  return profile;
}

Ranking ranking_of(std::int64_t count, const std::string& by, double min_seconds, Bytes min_bytes) {
  if (count < 0) throw InputError(fmt::format("count must be zero or more, not {}", count));
  if (by != "time" && by != "memory") {
    throw InputError("by must be 'time' or 'memory', not " + quote(by));
  }
  return {static_cast<std::size_t>(count), by == "memory", min_seconds, min_bytes};
}

void bind_row(nb::module_& module) {
  nb::class_<ProfileRow>(module, "ProfileRow", "An op, a layer or a phase, over one step.")
      .def_ro("name", &ProfileRow::name)
      .def_ro("runs", &ProfileRow::runs)
      .def_ro("seconds", &ProfileRow::seconds, "The mean over the timed steps.")
      .def_ro("deviation", &ProfileRow::deviation, "Their standard deviation, in seconds.")
      .def_prop_ro(
          "phase_seconds",
          [](const ProfileRow& row) {
            nb::typed<nb::dict, nb::str, double> seconds;
            for (std::size_t phase = 0; phase < profile_phases.size(); ++phase) {
              seconds[std::string(profile_phases.at(phase)).c_str()] = row.phase_seconds.at(phase);
            }
            return seconds;
          },
          "The mean split into forward, loss, backward, update and recomputed.")
      .def_ro("output_bytes", &ProfileRow::output_bytes)
      .def_ro("workspace_bytes", &ProfileRow::workspace, "The largest among its ops.")
      .def("__repr__", [](const ProfileRow& row) {
        return fmt::format("<{}: {} +- {}, outputs {}, workspace {}>", quote(row.name),
                           format_seconds(row.seconds), format_seconds(row.deviation),
                           format_bytes(row.output_bytes), format_bytes(row.workspace));
      });
}

}  // namespace

void bind_profile(nb::module_& module) {
  using Self = const BoundProfile&;
  bind_row(module);
  nb::class_<BoundProfile>(module, "Profile", "A step's measured time and memory.")
      .def_prop_ro(
          "seconds", [](Self self) { return self.total.seconds; }, "The mean of a step.")
      .def_prop_ro("deviation", [](Self self) { return self.total.deviation; })
      .def_prop_ro("samples_per_second", [](Self self) { return self.samples_per_second(); })
      .def_prop_ro("peak_bytes", [](Self self) { return self.peak_bytes(); })
      .def_ro("ops", &Profile::ops)
      .def_ro("layers", &Profile::layers)
      .def_ro("phases", &Profile::phases)
      .def_ro("plan", &BoundProfile::plan,
              "The plan that the step followed. Its report has the measured times and memory.")
      .def_prop_ro(
          "graph",
          [](Self self) { return self.plan ? std::optional(*self.plan->graph) : std::nullopt; },
          "That plan's graph, with the measured times as its costs.")
      .def(
          "top",
          [](Self self, std::int64_t count, const std::string& by, bool layers, double min_seconds,
             Bytes min_bytes) {
            return top_rows(layers ? self.layers : self.ops,
                            ranking_of(count, by, min_seconds, min_bytes));
          },
          "count"_a = 10, "by"_a = "time", nb::kw_only(), "layers"_a = false, "min_seconds"_a = 0.0,
          "min_bytes"_a = 0,
          "The top ops or layers by 'time' or 'memory' that reach both thresholds.")
      .def(
          "table",
          [](Self self, std::int64_t count, double min_seconds, Bytes min_bytes) {
            return profile_table(self, ranking_of(count, "time", min_seconds, min_bytes));
          },
          "count"_a = 5, nb::kw_only(), "min_seconds"_a = 0.0, "min_bytes"_a = 0,
          "What printing shows, with lists of another length or with thresholds.")
      .def(
          "save_trace",
          [](Self self, const std::filesystem::path& path) {
            write_text(path, profile_trace(self));
          },
          "path"_a, "Write a Chrome trace of the mean step, which Perfetto opens.")
      .def("__repr__", [](Self self) { return profile_table(self, {.count = 5}); });

  nb::class_<OpRecord>(module, "OpRecord")
      .def(nb::init<std::string, std::string, std::string, std::string, std::vector<double>, Bytes,
                    Bytes, Bytes>(),
           nb::kw_only(), "name"_a, "kind"_a, "layer"_a, "phase"_a, "seconds"_a, "output_bytes"_a,
           "workspace"_a, "memory_bytes"_a = 0);
  module.def(
      "make_profile",
      [](std::string name, std::vector<OpRecord> records, std::optional<std::int64_t> batch_size) {
        return BoundProfile{make_profile(std::move(name), std::move(records), batch_size)};
      },
      "name"_a, "records"_a, "batch_size"_a.none());
  module.def("profile_plan", &profile_plan, "plan"_a, "runs"_a, "memory_bytes"_a,
             "batch_size"_a.none());
  module.def(
      "with_measured_costs",
      [](const Graph& graph, Self profile) { return with_measured_costs(graph, profile); },
      "graph"_a, "profile"_a);
}

}  // namespace remate::python
