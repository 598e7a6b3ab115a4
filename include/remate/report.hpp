// Reports on a plan. Each function verifies the plan, and replaces its file atomically.
#pragma once

#include <cstdint>
#include <filesystem>
#include <functional>
#include <string>
#include <vector>

#include "remate/plan.hpp"

namespace remate {

enum class Plot : std::uint8_t { memory, schedule, curve };

struct ReportOptions {
  double time_limit = 8;  // seconds for planning the curve's other budgets
  // Empty, or the bytes measured at each step of the plan, with 0 where there is no reading.
  std::vector<Bytes> measured_bytes;
  std::function<void(const Progress&)> on_progress;  // as in PlanOptions
  // Turns an SVG into the bytes of a PNG file, with a library such as resvg or librsvg.
  std::function<std::string(const std::string&)> rasterise;
};

// Writes SVG, or PNG if the file's extension says so and the options can rasterise.
void save_plot(const Graph& graph, const Plan& plan, Plot plot, const std::filesystem::path& path,
               const ReportOptions& options = {});

// One HTML page with the plots and a table of layers. It loads nothing.
void save_report(const Graph& graph, const Plan& plan, const std::filesystem::path& path,
                 const ReportOptions& options = {});

// A Chrome trace file, which Perfetto opens.
void save_trace(const Graph& graph, const Plan& plan, const std::filesystem::path& path);

}  // namespace remate
