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

struct TracedTransfer {
  std::string_view name;
  Move::Kind kind = Move::Kind::store;
  double start = 0;  // in seconds
  double end = 0;
  Bytes bytes = 0;
};

// The runs end to end, nested as step, phase, layer and op, with a memory counter. Loads and
// stores have a track each.
std::string trace_json(std::string_view title, std::span<const TracedRun> runs,
                       std::span<const TracedTransfer> transfers = {});

// The same for a verified plan. With relative costs, the plain step lasts one second.
std::string trace_json(const Graph& graph, const Plan& plan);

}  // namespace remate
