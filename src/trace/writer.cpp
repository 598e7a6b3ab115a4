#include "trace/writer.hpp"

#include <fmt/format.h>

#include <algorithm>
#include <cmath>
#include <vector>

#include "draw/escape.hpp"
#include "graph/formats.hpp"
#include "report/plots.hpp"

namespace remate {
namespace {

// Whole nanoseconds, so that rounding cannot push a slice out of its parent.
using Time = std::int64_t;

constexpr double longest_step_seconds = 1e6;

Time nanoseconds(double seconds) {
  return std::llround(seconds * 1e9);
}

std::string microseconds(Time time) {
  return fmt::format("{}.{:03}", time / 1000, time % 1000);
}

std::string slice(std::string_view name, std::string_view category, Time start, Time end,
                  std::string_view arguments = "", int track = 1) {
  return fmt::format(
      ",\n"
      R"({{"ph":"X","pid":1,"tid":{},"cat":"{}","name":{},"ts":{},"dur":{},"args":{{{}}}}})",
      track, category, json_string(name), microseconds(start), microseconds(end - start),
      arguments);
}

std::string counter(Time time, Bytes bytes) {
  return fmt::format(
      ",\n"
      R"({{"ph":"C","pid":1,"name":"memory","ts":{},"args":{{"bytes":{}}}}})",
      microseconds(time), bytes);
}

std::string_view phase_of(const TracedRun& run) {
  return run.is_repeat ? "recomputed" : run.phase;
}

}  // namespace

std::string trace_json(std::string_view title, std::span<const TracedRun> runs,
                       std::span<const TracedTransfer> transfers) {
  std::vector<Time> starts{0};
  for (const TracedRun& run : runs) {
    starts.push_back(starts.back() + std::max<Time>(1, nanoseconds(run.seconds)));
  }
  std::string text = fmt::format(
      R"({{"displayTimeUnit":"ms","traceEvents":[{{"ph":"M","pid":1,"name":"process_name",)"
      R"("args":{{"name":{}}}}})",
      json_string(title));
  text += slice("step", "step", 0, starts.back());

  std::size_t phase_end = 0;
  std::size_t layer_end = 0;
  for (std::size_t at = 0; at < runs.size(); ++at) {
    const TracedRun& run = runs[at];
    if (at == phase_end) {
      while (phase_end < runs.size() && phase_of(runs[phase_end]) == phase_of(run)) ++phase_end;
      if (!phase_of(run).empty()) {
        text += slice(phase_of(run), "phase", starts[at], starts[phase_end]);
      }
    }
    if (at == layer_end) {
      while (layer_end < phase_end && runs[layer_end].layer == run.layer) ++layer_end;
      if (!run.layer.empty()) text += slice(run.layer, "layer", starts[at], starts[layer_end]);
    }
    text +=
        slice(fmt::format("{}{}", run.name, run.is_repeat ? " (repeat)" : ""), "op", starts[at],
              starts[at + 1],
              fmt::format(R"("kind":{},"repeat":{},"output_bytes":{},"workspace":{})",
                          json_string(run.kind), run.is_repeat, run.output_bytes, run.workspace));
    if (run.memory_bytes > 0) text += counter(starts[at], run.memory_bytes);
  }
  for (const auto& [name, kind, start, end, bytes] : transfers) {
    text += slice(name, to_string(kind), nanoseconds(start), nanoseconds(end),
                  fmt::format(R"("bytes":{})", bytes), kind == Move::Kind::load ? 2 : 3);
  }
  return text + "]}\n";
}

std::string trace_json(const Graph& graph, const Plan& plan) {
  const Occupancy occupancy = find_occupancy(graph, plan.steps, plan.offloading);
  const bool as_stated = graph.cost_unit == CostUnit::seconds && plan.cost < longest_step_seconds;
  const double unit = as_stated || plan.cost == 0 ? 1 : plan.cost / (1 + plan.overhead);
  std::vector<TracedRun> runs;
  const Simulation& simulation = occupancy.simulation;
  double clock = 0;
  for (std::size_t step = 0; step < plan.steps.size(); ++step) {
    const Op& op = graph.ops[plan.steps[step]];
    if (!simulation.starts.empty()) {
      if (const double wait = simulation.starts[step] - clock; wait > 0) {
        runs.push_back(
            {"wait for a move", "wait", layer_of(op), to_string(op.phase), false, wait / unit});
      }
      clock = simulation.starts[step] + op.cost;
    }
    runs.push_back({op.name, op.kind, layer_of(op), to_string(op.phase), occupancy.is_repeat[step],
                    op.cost / unit, output_bytes(graph, op), op.workspace,
                    simulation.memory[step]});
  }
  std::vector<TracedTransfer> transfers;
  for (const auto& [kind, id, start, end] : simulation.transfers) {
    const Tensor& tensor = graph.tensors[id];
    transfers.push_back({tensor.name, kind, start / unit, end / unit, tensor.bytes});
  }
  return trace_json(titled(graph, "Remate plan"), runs, transfers);
}

}  // namespace remate
