// What the host spends beside the kernels, which is most of a step whose kernels are short.
//
// The unit is the tick: the time of one call of the smallest op from Python. The factors were
// fitted on benchmarks/language_models.py.
#pragma once

#include <cstdint>

#include "remate/graph.hpp"

namespace remate::tape {

// How often each thing happened in a forward pass.
struct Activity {
  // Of the user's code and of autograd, with or without Remate.
  double plain_ticks() const { return 2.0 * calls + 2.0 * views + 3.0 * modules; }
  double recording_ticks() const { return 7.0 * calls + 4.0 * views + following_ticks(); }
  // When only the outline is followed.
  double following_ticks() const { return 3.0 * modules + 3.0 * saved; }

  std::int64_t calls = 0;
  std::int64_t views = 0;
  std::int64_t modules = 0;
  std::int64_t saved = 0;
  double kernel_seconds = 0;
  Bytes made_bytes = 0;
};

inline constexpr double repeat_ticks = 2;
inline constexpr double node_ticks = 1;

}  // namespace remate::tape
