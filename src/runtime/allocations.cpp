#include "runtime/allocations.hpp"

#include <algorithm>
#include <unordered_map>

namespace remate {

Usage replay_allocations(std::span<const AllocatorEvent> events) {
  std::unordered_map<std::uint64_t, Bytes> blocks;
  Usage usage;
  Bytes older_released = 0;
  for (const AllocatorEvent& event : events) {
    // A request for an address in use also ends its block: some allocators report a release late.
    if (const auto block = blocks.extract(event.address)) {
      usage.kept_bytes -= block.mapped();
    } else if (event.bytes < 0) {
      older_released -= event.bytes;
    }
    if (event.bytes > 0) {
      blocks[event.address] = event.bytes;
      usage.kept_bytes += event.bytes;
      usage.peak_bytes = std::max(usage.peak_bytes, usage.kept_bytes - older_released);
    }
    usage.levels.push_back(usage.kept_bytes - older_released);
  }
  return usage;
}

}  // namespace remate
