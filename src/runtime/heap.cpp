#include "runtime/heap.hpp"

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

void keep_heap_tight_if_needed([[maybe_unused]] Bytes step_bytes) {
#ifdef __GLIBC__
  constexpr int smallest_mapped_block = 64 * 1024;
  constexpr Bytes room_for_holes = 3;
  if (free_host_bytes() / room_for_holes >= step_bytes) return;
  mallopt(M_MMAP_THRESHOLD, smallest_mapped_block);
  mallopt(M_TRIM_THRESHOLD, 2 * smallest_mapped_block);
  trim_heap();
#endif
}

}  // namespace remate
