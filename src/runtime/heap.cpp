#include "runtime/heap.hpp"

#include <algorithm>
#include <atomic>
#include <climits>
#include <cstdlib>

#include "runtime/host_memory.hpp"

#ifdef __GLIBC__
#include <malloc.h>
#endif

namespace remate {

void trim_heap() {
#ifdef __GLIBC__
  malloc_trim(0);
#endif
}

void fit_heap_to([[maybe_unused]] Bytes step_bytes) {
#ifdef __GLIBC__
  constexpr int smallest_mapped_block = 64 * 1024;
  constexpr Bytes room_for_holes = 3;
  constexpr int largest_heap_block = 32 << 20;  // glibc's own limit
  static std::atomic<bool> is_tight = false;
  if (free_host_bytes() / room_for_holes >= step_bytes) {
    const bool is_users = getenv("MALLOC_MMAP_THRESHOLD_") || getenv("MALLOC_TRIM_THRESHOLD_");
    if (is_tight || is_users) return;
    mallopt(M_MMAP_THRESHOLD, largest_heap_block);
    mallopt(M_TRIM_THRESHOLD, std::clamp<Bytes>(2 * step_bytes, 2L * largest_heap_block, INT_MAX));
    return;
  }
  is_tight = true;
  mallopt(M_MMAP_THRESHOLD, smallest_mapped_block);
  mallopt(M_TRIM_THRESHOLD, 2 * smallest_mapped_block);
  trim_heap();
#endif
}

}  // namespace remate
