// The ops in a profiler's trace file. The readers throw InputError.
#pragma once

#include <string>
#include <string_view>
#include <vector>

namespace remate {

struct TimedEvent {
  std::string name;
  std::string track;  // events on one track may nest
  double start = 0;   // both in microseconds
  double duration = 0;
};

// Adds the event's size to `held_bytes`, and throws once that is over the limit.
void count_event(const TimedEvent& event, std::size_t& held_bytes);

bool is_chrome_trace(std::string_view text);

// From PyTorch's profiler, TensorFlow's timeline or trace viewer, or Remate. If the file does not
// mark its ops as one of those does, every slice counts.
std::vector<TimedEvent> read_chrome_trace(std::string_view text);

// From the .xplane.pb file that TensorFlow's profiler writes.
std::vector<TimedEvent> read_xplane(std::string_view bytes);

}  // namespace remate
