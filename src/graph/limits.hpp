// Limits on input, far above real use. They keep sums from overflowing and readers bounded.
#pragma once

#include <cstddef>

#include "remate/graph.hpp"

namespace remate {

inline constexpr std::size_t max_ops = 4'000'000;
inline constexpr std::size_t max_tensors = 16'000'000;
inline constexpr std::size_t max_file_bytes = std::size_t{1} << 29;  // after unpacking too
inline constexpr int max_json_depth = 64;
inline constexpr std::size_t max_json_values = 50'000'000;
inline constexpr std::size_t max_trace_bytes = std::size_t{1} << 30;  // of its events in memory
inline constexpr Bytes max_total_bytes = Bytes{1} << 60;
inline constexpr double max_op_cost = 1e100;

}  // namespace remate
