// A step as a Chrome trace file, which Perfetto opens.
#pragma once

#include <span>
#include <string>
#include <string_view>

#include "remate/plan.hpp"

namespace remate {

struct TracedRun {
  std::string_view name;
  std::string_view kind;
  std::string_view layer;
  std::string_view phase;
  bool is_repeat = false;
  double seconds = 0;
  Bytes output_bytes = 0;
  Bytes workspace = 0;
  Bytes memory_bytes = 0;  // 0 if it is not known
};

// The runs end to end, nested as step, phase, layer and op, with a memory counter.
std::string trace_json(std::string_view title, std::span<const TracedRun> runs);

// The same for a verified plan. With relative costs, the plain step lasts one second.
std::string trace_json(const Graph& graph, const Plan& plan);

}  // namespace remate
