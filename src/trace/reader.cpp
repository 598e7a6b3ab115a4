#include "trace/reader.hpp"

#include "graph/limits.hpp"
#include "graph/text.hpp"
#include "remate/errors.hpp"

namespace remate {

void count_event(const TimedEvent& event, std::size_t& held_bytes) {
  held_bytes += sizeof event + event.name.size() + event.track.size();
  if (held_bytes > max_trace_bytes) {
    throw InputError("the trace's events are over the limit of " + format_bytes(max_trace_bytes));
  }
}

}  // namespace remate
