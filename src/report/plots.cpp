#include "report/plots.hpp"

#include <fmt/format.h>

#include <algorithm>
#include <array>
#include <cmath>

#include "graph/structure.hpp"
#include "graph/text.hpp"

namespace remate {
namespace {

using Mark = LegendEntry::Mark;

constexpr std::array<Ink, role_count> role_inks{{{"role0", 0x4a6fa5, 0x5578ad},
                                                 {"role1", 0xa58fc9, 0x9279bd},
                                                 {"role2", 0xeda145, 0xcf8a35},
                                                 {"role3", 0x5fb8a5, 0x3d9684},
                                                 {"role4", 0xe3a5c0, 0xb9789a}}};
constexpr Ink plain_ink{"plain", 0x868f99, 0x8b95a1};
constexpr Ink budget_ink{"budget", 0xcf222e, 0xff7b72};
constexpr Ink held_ink{"held", 0xcfe3f5, 0x28425c};
constexpr Ink planned_ink{"planned", 0x1c5fb0, 0x79b8ff};
constexpr Ink repeat_ink{"repeat", 0xd9480f, 0xffa057};

// A run of steps that is drawn as its highest, so that no peak gets lost.
struct Column {
  double left = 0;
  double right = 0;
  std::size_t step = 0;
};

std::vector<Column> columns_of(const Chart& chart, std::span<const Bytes> memory) {
  std::vector<Column> columns;
  for (std::size_t step = 0; step < memory.size(); ++step) {
    if (columns.empty() || columns.back().right - columns.back().left >= 1) {
      columns.push_back({.left = chart.x(step), .step = step});
    }
    Column& column = columns.back();
    column.right = chart.x(step + 1);
    if (memory[step] > memory[column.step]) column.step = step;
  }
  return columns;
}

Line outline(const Chart& chart, std::span<const Bytes> memory, double width) {
  Line line{.width = width};
  for (const auto& [left, right, step] : columns_of(chart, memory)) {
    if (memory[step] == 0) continue;
    const double y = chart.y(memory[step]);
    if (right - left < 3) {
      line.points.push_back({(left + right) / 2, y});
    } else {
      line.points.insert(line.points.end(), {{left, y}, {right, y}});
    }
  }
  return line;
}

// Each role's area reaches down to the axis, and the next lower one is painted over it.
void stack_roles(Chart& chart, const Occupancy& occupancy) {
  const std::vector<Column> columns = columns_of(chart, occupancy.simulation.memory);
  for (std::size_t role = role_count; role-- > 0;) {
    std::vector<Box> boxes;
    for (const auto& [left, right, step] : columns) {
      Bytes height = 0;
      for (std::size_t lower = 0; lower <= role; ++lower) height += occupancy.by_role[step][lower];
      const double top = chart.y(height);
      if (!boxes.empty() && boxes.back().top == top) {
        boxes.back().right = right;
      } else {
        boxes.push_back({left, top, right, chart.y(0)});
      }
    }
    chart.add(role_inks.at(role), Boxes{std::move(boxes)});
  }
}

// Ops across and stages down, in at most as many cells as can be told apart.
class StageGrid {
 public:
  StageGrid(std::size_t op_count, const Box& frame)
      : op_count_(op_count),
        columns_(std::min(op_count, static_cast<std::size_t>(frame.width() / 2))),
        rows_(std::min(op_count, static_cast<std::size_t>(frame.height() / 2))),
        frame_(frame),
        cells_(columns_ * rows_) {}

  void mark(std::size_t op, std::size_t first_stage, std::size_t last_stage) {
    for (std::size_t row = row_of(first_stage); row <= row_of(last_stage); ++row) {
      cells_[op * columns_ / op_count_ * rows_ + row] = true;
    }
  }

  Boxes boxes() const {
    const double width = frame_.width() / columns_;
    const double height = frame_.height() / rows_;
    Boxes result;
    for (std::size_t cell = 0; cell < cells_.size(); ++cell) {
      if (!cells_[cell]) continue;
      const std::size_t column = cell / rows_;
      const std::size_t row = cell % rows_;
      const double left = frame_.left + width * column;
      const double top = frame_.top + height * row;
      if (row == 0 || !cells_[cell - 1]) result.boxes.push_back({left, top, left + width});
      result.boxes.back().bottom = top + height;
    }
    return result;
  }

 private:
  // Repeats may follow the last first run.
  std::size_t row_of(std::size_t stage) const {
    return std::min(stage, op_count_ - 1) * rows_ / op_count_;
  }

  std::size_t op_count_;
  std::size_t columns_;
  std::size_t rows_;
  Box frame_;
  std::vector<bool> cells_;
};

}  // namespace

std::string titled(const Graph& graph, const std::string& subject) {
  return graph.name.empty() ? subject : subject + ": " + graph.name;
}

Drawing memory_plot(const Graph& graph, const Plan& plan, const Occupancy& occupancy,
                    std::span<const Bytes> measured, const ChartSize& size) {
  Bytes highest = std::max(plan.peak_bytes, plan.plain_peak_bytes);
  for (const Bytes bytes : measured) highest = std::max(highest, bytes);
  // A budget far above the data would flatten it, so then only the legend gives it.
  const bool shows_budget = plan.budget_bytes > 0 && plan.budget_bytes / 2 <= highest;
  if (shows_budget) highest = std::max(highest, plan.budget_bytes);

  std::vector<LegendEntry> legend;
  for (std::size_t role = 0; role < role_count; ++role) {
    legend.push_back({std::string(role_names.at(role)), role_inks.at(role)});
  }
  legend.push_back({"plain", plain_ink, Mark::line});
  if (!measured.empty()) legend.push_back({"measured", text_ink, Mark::line});
  if (plan.budget_bytes > 0) {
    legend.push_back({"budget " + format_bytes(plan.budget_bytes), budget_ink, Mark::dashes});
  }
  Chart chart(size, titled(graph, "Memory over the step"), legend,
              {"ops run", Axis::Unit::count, 0, 1.0 * plan.steps.size()},
              {"memory", Axis::Unit::bytes, 0, 1.03 * highest});
  stack_roles(chart, occupancy);
  chart.add(plain_ink, outline(chart, simulate(graph, plain_steps(graph)).memory, 1.5));
  chart.add(text_ink, outline(chart, measured, 1));
  if (shows_budget) {
    const double y = chart.y(plan.budget_bytes);
    chart.add(budget_ink, Line{{{chart.frame().left, y}, {chart.frame().right, y}}, 1.5, true});
  }
  return chart.drawing();
}

Drawing schedule_plot(const Graph& graph, const Plan& plan, const Occupancy& occupancy,
                      const ChartSize& size) {
  const std::size_t count = graph.ops.size();
  Chart chart(size, titled(graph, "Schedule"),
              {{"first run", planned_ink}, {"recomputed", repeat_ink}, {"output held", held_ink}},
              {"op, in the plain order", Axis::Unit::count, 0, 1.0 * count},
              {"stage", Axis::Unit::count, 0, 1.0 * count, true});
  StageGrid held(count, chart.frame());
  StageGrid first_runs = held;
  StageGrid repeats = held;
  std::vector<std::size_t> stage{0};
  for (std::size_t step = 0; step < plan.steps.size(); ++step) {
    const bool is_repeat = occupancy.is_repeat[step];
    (is_repeat ? repeats : first_runs).mark(plan.steps[step], stage[step], stage[step]);
    stage.push_back(stage[step] + (is_repeat ? 0 : 1));
  }
  // Where ops share a cell, a few held statistics would hide that the activations were freed.
  const Bytes least_shown = count > chart.frame().width() / 2 ? plan.peak_bytes / 4096 : 0;
  for (const Copy& copy : occupancy.simulation.copies) {
    if (graph.tensors[copy.tensor].bytes <= least_shown) continue;
    held.mark(plan.steps[copy.first], stage[copy.first], stage[copy.last]);
  }
  chart.add(held_ink, held.boxes());
  chart.add(planned_ink, first_runs.boxes());
  chart.add(repeat_ink, repeats.boxes());
  return chart.drawing();
}

Drawing curve_plot(const Graph& graph, const Plan& plan, const Tradeoff& tradeoff,
                   const ChartSize& size) {
  // A rule may cost many times the step, which would flatten the curve. The legend has its figure.
  const double ceiling = std::max({1.0, 2 * plan.overhead, 1.5 * tradeoff.found.front().overhead});
  double highest = std::max({0.01, plan.overhead, tradeoff.found.front().overhead});
  Bytes most_bytes = tradeoff.found.back().bytes;
  std::vector<LegendEntry> legend{{"best found", planned_ink, Mark::line},
                                  {"proven bound", text_ink, Mark::dashes},
                                  {"this plan", budget_ink, Mark::dot}};
  for (std::size_t index = 0; index < tradeoff.baselines.size(); ++index) {
    const auto& [solver, point] = tradeoff.baselines[index];
    if (point.overhead <= ceiling) highest = std::max(highest, point.overhead);
    most_bytes = std::max(most_bytes, point.bytes);
    const std::string label = fmt::format("{} +{:.0f}%", solver, 100 * point.overhead);
    legend.push_back({label, role_inks.at(index), Mark::dot});
  }
  const Bytes least_bytes = tradeoff.found.front().bytes;
  const double gap = 0.04 * std::max<double>(most_bytes - least_bytes, 0.1 * most_bytes);
  Chart chart(
      size, titled(graph, "Memory against time"), legend,
      {"peak memory", Axis::Unit::bytes, std::max(0.0, least_bytes - gap), most_bytes + gap},
      {"extra time", Axis::Unit::share, 0, 1.05 * highest});

  const auto place = [&](const TradeoffPoint& point) {
    return Point{chart.x(point.bytes), chart.y(point.overhead)};
  };
  Line found{.width = 3};
  Line bound{.width = 1.2, .dashed = true};
  for (const TradeoffPoint& point : tradeoff.found) found.points.push_back(place(point));
  for (const TradeoffPoint& point : tradeoff.bound) bound.points.push_back(place(point));
  chart.add(planned_ink, found);
  chart.add(text_ink, bound);
  for (const Point& point : found.points) chart.add(planned_ink, Line{{point}, 7});
  for (std::size_t index = 0; index < tradeoff.baselines.size(); ++index) {
    const TradeoffPoint& point = tradeoff.baselines[index].point;
    if (point.overhead <= ceiling) chart.add(role_inks.at(index), Line{{place(point)}, 10});
  }
  chart.add(budget_ink, Line{{place({plan.peak_bytes, plan.overhead})}, 10});
  return chart.drawing();
}

std::vector<Ink> plot_inks() {
  std::vector<Ink> inks{paper_ink,  text_ink, muted_ink,   grid_ink,  plain_ink,
                        budget_ink, held_ink, planned_ink, repeat_ink};
  inks.insert(inks.end(), role_inks.begin(), role_inks.end());
  return inks;
}

}  // namespace remate
