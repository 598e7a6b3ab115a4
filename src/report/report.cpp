#include "remate/report.hpp"

#include <fmt/format.h>

#include <cctype>

#include "graph/file_io.hpp"
#include "report/page.hpp"
#include "report/plots.hpp"
#include "trace/writer.hpp"

namespace remate {
namespace {

Plan checked_plan(const Graph& graph, const Plan& plan, const ReportOptions& options) {
  const std::size_t readings = options.measured_bytes.size();
  if (readings != 0 && readings != plan.steps.size()) {
    throw InputError(fmt::format("there are {} measurements for a plan of {} steps", readings,
                                 plan.steps.size()));
  }
  if (!(options.time_limit > 0)) {
    throw InputError(
        fmt::format("the time limit must be more than zero, not {}", options.time_limit));
  }
  return verify(graph, plan);
}

Tradeoff tradeoff_of(const Graph& graph, const Plan& plan, const ReportOptions& options) {
  return find_tradeoff(graph, plan,
                       {.time_limit = options.time_limit, .on_progress = options.on_progress});
}

Drawing draw(const Graph& graph, const Plan& plan, Plot plot, const ReportOptions& options) {
  if (plot == Plot::curve) return curve_plot(graph, plan, tradeoff_of(graph, plan, options), {});
  const Occupancy occupancy = find_occupancy(graph, plan.steps, plan.offloading);
  if (plot == Plot::schedule) return schedule_plot(graph, plan, occupancy, {.frame_height = 520});
  return memory_plot(graph, plan, occupancy, options.measured_bytes, {});
}

}  // namespace

void save_plot(const Graph& graph, const Plan& plan, Plot plot, const std::filesystem::path& path,
               const ReportOptions& options) {
  std::string extension = path.extension().string();
  for (char& letter : extension) letter = std::tolower(static_cast<unsigned char>(letter));
  if (extension != ".svg" && extension != ".png") {
    throw InputError(display_name(path) + ": a plot's name must end in .svg or .png");
  }
  if (extension == ".png" && !options.rasterise) {
    throw InputError(display_name(path) + ": a PNG needs ReportOptions::rasterise; or name a .svg");
  }
  const std::string svg = to_svg(draw(graph, checked_plan(graph, plan, options), plot, options));
  write_text(path, extension == ".png" ? options.rasterise(svg) : svg);
}

void save_report(const Graph& graph, const Plan& plan, const std::filesystem::path& path,
                 const ReportOptions& options) {
  const Plan checked = checked_plan(graph, plan, options);
  write_text(path, report_page(graph, checked, tradeoff_of(graph, checked, options),
                               options.measured_bytes));
}

void save_trace(const Graph& graph, const Plan& plan, const std::filesystem::path& path) {
  write_text(path, trace_json(graph, verify(graph, plan)));
}

}  // namespace remate
