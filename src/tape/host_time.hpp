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
  // The time of the user's code and of autograd, which is spent with or without Remate.
  double plain_ticks() const {
    return 2.0 * calls + 2.0 * views + 3.0 * modules + 8.0 * large_calls;
  }
  double recording_ticks() const {
    return 20.0 * calls + 10.0 * views + 5.0 * modules + 9.0 * saved + 55.0 * large_calls;
  }
  // The time that Remate adds to an unrecorded step, of which it follows only the outline.
  double following_ticks() const { return 8.0 * modules + 6.5 * saved + 12.0 * large_calls; }

  std::int64_t calls = 0;
  std::int64_t large_calls = 0;  // they push the host's code out of the processor's cache
  std::int64_t views = 0;
  std::int64_t modules = 0;
  std::int64_t saved = 0;
  double kernel_seconds = 0;
  Bytes made_bytes = 0;
};

inline constexpr Bytes large_call_bytes = 256 << 10;
inline constexpr double repeat_ticks = 9;

}  // namespace remate::tape
