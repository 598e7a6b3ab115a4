#include "runtime/heap.hpp"

#include <algorithm>
#include <atomic>
#include <climits>
#include <cstdlib>
#include <utility>

#include "runtime/host_memory.hpp"

#ifdef __GLIBC__
#include <malloc.h>
#endif

namespace remate {
namespace {

constexpr Bytes least_slack = 16 << 20;
constexpr Bytes looks_per_slack = 4;

std::atomic<Bytes> slack = 0;  // the growth allowed before a trim; 0 turns the watch off
std::atomic<Bytes> live_mark = 0;
std::atomic<Bytes> unseen = 0;
std::atomic<Bytes> paged = 0;
thread_local bool is_left_alone = false;

Bytes used_bytes() {
  return resident_host_bytes() + paged;
}

}  // namespace

bool leave_heap_alone(bool leaves) {
  return std::exchange(is_left_alone, leaves);
}

bool is_heap_left_alone() {
  return is_left_alone;
}

void begin_heap_watch(const Plan& plan) {
  if (is_left_alone) return;
  const Bytes allowed = std::max(least_slack, (plan.peak_bytes - plan.resident_bytes) / 4) +
                        plan.budget_bytes - plan.peak_bytes;
  slack = allowed;
  // Large growth between steps comes from other code, which will reuse its own holes. So the watch
  // starts afresh after that, or after a large drop.
  const Bytes now = used_bytes();
  if (now - live_mark > 2 * allowed || now < live_mark / 2) live_mark = now;
}

void watch_heap(Bytes allocated) {
  const Bytes allowed = slack;
  if (is_left_alone || allowed == 0 || (unseen += allocated) < allowed / looks_per_slack) return;
  unseen = 0;
  if (used_bytes() - live_mark <= allowed) return;
  trim_heap();
  live_mark = std::max<Bytes>(live_mark, used_bytes());
}

void note_moved_out(Bytes bytes, bool was_resident) {
  if (was_resident) live_mark = std::max<Bytes>(0, live_mark - bytes);
  watch_heap(bytes);
}

void note_paged(Bytes change) {
  paged += change;
  if (change > 0) watch_heap(change);
}

void trim_heap() {
#ifdef __GLIBC__
  malloc_trim(0);
#endif
}

void fit_heap_to([[maybe_unused]] Bytes step_bytes) {
  if (is_left_alone) return;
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
