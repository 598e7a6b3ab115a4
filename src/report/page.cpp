#include "report/page.hpp"

#include <fmt/format.h>
#include <fmt/ranges.h>

#include <algorithm>
#include <unordered_map>

#include "draw/escape.hpp"
#include "graph/text.hpp"
#include "report/layers.hpp"
#include "report/page_files.hpp"
#include "report/plots.hpp"
#include "report/table.hpp"

namespace remate {
namespace {

// Long names are shortened until all of them take no more than this.
constexpr std::size_t name_allowance = 2'400'000;

std::string figures_html(const Plan& plan, std::span<const Bytes> measured) {
  std::vector<TableRow> rows = plan_rows(plan, "the plain step");
  if (!measured.empty()) {
    rows.emplace_back("measured peak", format_bytes(std::ranges::max(measured)));
  }
  std::string html;
  for (const auto& [label, value] : rows) {
    html += fmt::format("<div><dt>{}</dt><dd>{}</dd></div>", xml_text(label), xml_text(value));
  }
  return html;
}

// Each chart is drawn in two sizes, since one picture scaled down to a phone would be unreadable.
template <typename Draw>
std::string both_sizes(int frame_height, const Draw& draw) {
  return fmt::format(R"(<div class="wide">{}</div><div class="narrow">{}</div>)",
                     to_svg(draw(ChartSize{960, frame_height, false})),
                     to_svg(draw(ChartSize{360, frame_height * 2 / 3, false})));
}

class NameList {
 public:
  std::size_t index_of(std::string_view name) {
    const auto [place, is_new] = places_.try_emplace(name, names_.size());
    if (is_new) names_.push_back(name);
    return place->second;
  }

  std::string json() const {
    for (std::size_t longest = 256;; longest = longest * 3 / 4) {
      std::string text;
      for (const std::string_view name : names_) {
        text += (text.empty() ? "" : ",") + json_string(shorten(name, longest));
      }
      if (text.size() <= name_allowance || longest < 16) return "[" + text + "]";
    }
  }

 private:
  std::unordered_map<std::string_view, std::size_t> places_;
  std::vector<std::string_view> names_;
};

template <typename Items, typename Format>
std::string json_list(const Items& items, const Format& format) {
  std::string text;
  for (const auto& item : items) text += (text.empty() ? "" : ",") + format(item);
  return "[" + text + "]";
}

// Rows are lists, which page.js names as it reads them. A name is an index into "names".
std::string data_json(const Graph& graph, const Plan& plan, const Occupancy& occupancy,
                      std::span<const Bytes> measured) {
  NameList names;
  const std::string ops = json_list(graph.ops, [&](const Op& op) {
    return fmt::format("[{},{},{}]", names.index_of(op.name), names.index_of(layer_of(op)),
                       op.workspace);
  });
  const std::string holdings = json_list(occupancy.holdings, [&](const Holding& holding) {
    const TensorUse& use = occupancy.uses[holding.tensor];
    return fmt::format("[{},{},{},{},{},{}]", holding.first, holding.last, holding.bytes,
                       static_cast<int>(use.role), names.index_of(use.layer),
                       names.index_of(graph.tensors[holding.tensor].name));
  });
  const double percent = plan.cost > 0 ? 100 * (1 + plan.overhead) / plan.cost : 0;
  const std::string layers = json_list(layer_figures(graph, plan), [&](const LayerFigures& layer) {
    return fmt::format("[{},{},{},{},{:.4g},{:.4g},{},{}]", names.index_of(layer.name),
                       layer.at_plain_peak, layer.at_planned_peak, layer.output_bytes,
                       percent * layer.cost, percent * layer.extra_cost, layer.extra_runs,
                       layer.ops);
  });
  return fmt::format(R"({{"roles":{},"peakStep":{},"steps":[{}],"memory":[{}],"measured":[{}],)"
                     R"("ops":{},"holdings":{},"layers":{},"names":{}}})",
                     json_list(role_names, json_string), occupancy.simulation.peak_step,
                     fmt::join(plan.steps, ","), fmt::join(occupancy.simulation.memory, ","),
                     fmt::join(measured, ","), ops, holdings, layers, names.json());
}

}  // namespace

std::string report_page(const Graph& graph, const Plan& plan, const Tradeoff& tradeoff,
                        std::span<const Bytes> measured) {
  using fmt::arg;
  const Occupancy occupancy = find_occupancy(graph, plan.steps, plan.offloading);
  const auto memory = [&](const ChartSize& size) {
    return memory_plot(graph, plan, occupancy, measured, size);
  };
  const auto schedule = [&](const ChartSize& size) {
    return schedule_plot(graph, plan, occupancy, size);
  };
  const auto curve = [&](const ChartSize& size) { return curve_plot(graph, plan, tradeoff, size); };
  return fmt::format(
      fmt::runtime(page_html), arg("title", xml_text(shorten(titled(graph, "Remate plan"), 120))),
      arg("style", ink_styles(plot_inks()) + std::string(page_css)),
      arg("figures", figures_html(plan, measured)), arg("memory", both_sizes(300, memory)),
      arg("schedule", both_sizes(420, schedule)), arg("curve", both_sizes(280, curve)),
      arg("data", data_json(graph, plan, occupancy, measured)), arg("script", page_js));
}

std::string notebook_html(const Graph* graph, const Plan& plan, std::span<const Bytes> measured) {
  std::string html = "<table><caption>Remate plan</caption>";
  for (const auto& [label, value] : plan_rows(plan, "the plain step")) {
    html += fmt::format(R"(<tr><th>{}</th><td style="text-align:left">{}</td></tr>)",
                        xml_text(label), xml_text(value));
  }
  html += "</table>";
  if (graph == nullptr) return html;
  const Occupancy occupancy = find_occupancy(*graph, plan.steps, plan.offloading);
  return html + R"(<div style="overflow-x:auto">)" +
         to_svg(memory_plot(*graph, plan, occupancy, measured, {720, 220})) + "</div>";
}

}  // namespace remate
