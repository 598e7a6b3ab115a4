// Makes the process's memory follow its tensors' on the CPU. These do nothing outside glibc.
#pragma once

#include "remate/plan.hpp"

namespace remate {

// Hands the heap's free pages back to the system.
void trim_heap();

// Tunes glibc for a step that allocates `step_bytes`. glibc keeps freed blocks of up to 32 MiB, and
// the holes between them can add more than half to a step's memory. If the host has no room for
// that, large blocks are mapped and unmapped one by one from now on, which costs page faults. If it
// has room, the heap stops shrinking within a step, since a plan frees and allocates in turn and
// would pay for fresh pages each time.
void fit_heap_to(Bytes step_bytes);

// Starts to watch the heap for a step. An aligned request does not fit in the hole left by one of
// the same size, so the heap can grow by all that a step allocates. The watch trims the heap
// whenever the process has outgrown its live memory by more than the plan can spare.
void begin_heap_watch(const Plan& plan);
// Reports a new tensor to the watch, which reads the process's memory only now and then.
void watch_heap(Bytes allocated);
// Turns the watch and the tuning off or on for this thread, as a dry run's tensors take no memory.
// Returns the previous setting.
bool leave_heap_alone(bool leaves);
bool is_heap_left_alone();
// Reports that a tensor has moved from the heap to a file. If it was resident, the watch expects
// that much less live memory from now on.
void note_moved_out(Bytes bytes, bool was_resident);
// Reports offloaded bytes that were paged in or out. The watch counts them as memory in use.
void note_paged(Bytes change);

}  // namespace remate
