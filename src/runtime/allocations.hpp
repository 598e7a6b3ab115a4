// What an allocator's events add up to.
#pragma once

#include <cstdint>
#include <span>
#include <vector>

#include "remate/graph.hpp"

namespace remate {

struct AllocatorEvent {
  std::uint64_t address = 0;
  Bytes bytes = 0;  // positive for a request; negative for a release, or 0 if its size is unknown
};

struct Usage {
  Bytes peak_bytes = 0;       // above the level before the first event
  Bytes kept_bytes = 0;       // requested by these events and not released by them
  std::vector<Bytes> levels;  // after each event, above the level before the first
};

// The events are in order of time.
Usage replay_allocations(std::span<const AllocatorEvent> events);

}  // namespace remate
