#include "planning.hpp"

#include <fmt/format.h>
#include <fmt/ranges.h>
#include <unistd.h>

#include <limits>
#include <memory>

#include "planner/planner.hpp"

namespace remate::cli {
namespace {

constexpr int most_threads = 4096;

class ProgressLine {
 public:
  ProgressLine() = default;
  ProgressLine(const ProgressLine&) = delete;
  ProgressLine& operator=(const ProgressLine&) = delete;
  ~ProgressLine() {
    if (width_ > 0) std::fprintf(stderr, "\r%*s\r", width_, "");
  }

  void show(const Progress& progress) {
    constexpr int bar_width = 24;
    const std::string bar(static_cast<std::size_t>(progress.fraction * bar_width), '#');
    std::string line =
        fmt::format("planning [{:<{}}] {:3.0f}%", bar, bar_width, 100 * progress.fraction);
    if (progress.best_overhead) {
      line += fmt::format("  best so far {:+.2f}%", 100 * *progress.best_overhead);
    }
    width_ = std::max(width_, static_cast<int>(line.size()));
    std::fprintf(stderr, "\r%-*s", width_, line.c_str());
  }

 private:
  int width_ = 0;
};

}  // namespace

std::vector<Option> with_planning_options(std::vector<Option> options) {
  std::vector<std::string_view> names;
  for (const Solver& solver : solvers()) names.push_back(solver.name);
  options.push_back({"solver", "NAME", fmt::format("{} (default: auto)", fmt::join(names, ", "))});
  options.push_back({"time-limit", "SECONDS", "cut the search for a plan short"});
  options.push_back({"threads", "N", "use at most this many (default: 0, all cores)"});
  options.push_back({"seed", "N", "the same seed gives the same plan (default: 0)"});
  return options;
}

PlanOptions read_plan_options(const Arguments& arguments) {
  PlanOptions options;
  options.solver = arguments.text("solver").value_or(options.solver);
  options.time_limit = arguments.number("time-limit");
  options.threads = static_cast<int>(arguments.count("threads", 0, most_threads).value_or(0));
  options.seed = arguments.count("seed", 0, std::numeric_limits<std::uint64_t>::max()).value_or(0);
  check_options(options);
  if (isatty(STDERR_FILENO) != 0) {
    options.on_progress = [line = std::make_shared<ProgressLine>()](const Progress& progress) {
      line->show(progress);
    };
  }
  return options;
}

}  // namespace remate::cli
