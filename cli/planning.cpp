#include "planning.hpp"

#include <fmt/format.h>
#include <fmt/ranges.h>
#include <unistd.h>

#include <limits>
#include <memory>

#include "graph/text.hpp"
#include "planner/solvers.hpp"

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

Bytes parse_size(const std::string& text) {
  try {
    if (const Budget size = parse_budget(text); size.kind == Budget::Kind::bytes) return size.bytes;
  } catch (const InputError&) {  // its message speaks of a budget
  }
  throw InputError("--segment-bytes takes bytes or a size such as 64MiB, not " + quote(text));
}

}  // namespace

std::vector<Option> with_shared_options(std::vector<Option> options) {
  options.insert(options.end(),
                 {{"time-limit", "SECONDS", "cut the search for a plan short"},
                  {"threads", "N", "use at most this many (default: 0, all cores)"},
                  {"seed", "N", "the same seed gives the same plan (default: 0)"},
                  {"prove", "", "tighten the bound on the overhead with an integer program"},
                  {"keep", "NAME...", "keep: the tensors or ops to keep"}});
  return options;
}

std::vector<Option> with_planning_options(std::vector<Option> options) {
  std::vector<std::string_view> names;
  for (const Solver& solver : solvers()) names.push_back(solver.name);
  options.push_back({"solver", "NAME", fmt::format("{} (default: auto)", fmt::join(names, ", "))});
  options = with_shared_options(std::move(options));
  options.insert(
      options.end(),
      {{"candidates", "KIND", "chen-sqrt, chen-greedy: articulation (default) or linear"},
       {"segment-bytes", "SIZE", "chen-greedy: this segment size instead of a sweep"},
       {"snapshots", "N", "revolve: this many snapshots instead of a sweep"},
       {"threshold", "X", "lp-rounding: this threshold instead of a sweep"},
       {"random-rounding", "", "lp-rounding: round at random instead"}});
  return options;
}

Option budget_option() {
  return {"budget", "B", "8e9, 8GiB, 50% of the plain peak, or min", 'b'};
}

Budget read_budget(const Arguments& arguments, std::string_view command) {
  if (const std::optional<std::string> text = arguments.text("budget")) return parse_budget(*text);
  throw InputError(fmt::format("--budget is missing; see 'remate {} --help'", command));
}

PlanOptions read_plan_options(const Arguments& arguments) {
  PlanOptions options;
  options.solver = arguments.text("solver").value_or(options.solver);
  options.time_limit = arguments.number("time-limit");
  options.threads = static_cast<int>(arguments.count("threads", 0, most_threads).value_or(0));
  options.seed = arguments.count("seed", 0, std::numeric_limits<std::uint64_t>::max()).value_or(0);
  options.prove = arguments.has("prove");
  if (const auto text = arguments.text("candidates")) options.candidates = parse_candidates(*text);
  if (const auto text = arguments.text("segment-bytes")) options.segment_bytes = parse_size(*text);
  if (const auto count = arguments.count("snapshots", 1, std::numeric_limits<int>::max())) {
    options.snapshots = static_cast<int>(*count);
  }
  if (arguments.has("keep")) options.keep = arguments.values.at("keep");
  options.threshold = arguments.number("threshold");
  options.random_rounding = arguments.has("random-rounding");
  if (isatty(STDERR_FILENO) != 0) {
    options.on_progress = [line = std::make_shared<ProgressLine>()](const Progress& progress) {
      line->show(progress);
    };
  }
  return options;
}

}  // namespace remate::cli
