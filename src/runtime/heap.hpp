// Makes the process's memory follow its tensors' on the CPU. These do nothing outside glibc.
#pragma once

#include "remate/plan.hpp"

namespace remate {

// Hands the heap's free pages back to the system.
void trim_heap();

// glibc keeps freed blocks of up to 32 MiB, and the holes between them can add more than half to a
// step's memory. If a step that allocates `step_bytes` has no room for that, large blocks are
// mapped and unmapped one by one from now on. That costs page faults, and is not undone. If it has,
// the heap stops shrinking within a step: a plan frees and allocates in turn, and would pay for
// fresh pages each time.
void fit_heap_to(Bytes step_bytes);

// An aligned request does not fit in the hole that one of its size has left, so a step's heap can
// grow by all that it allocates. From the start of a step, the holes are therefore handed back
// whenever the process has outgrown its live memory by more than the plan can spare.
void begin_heap_watch(const Plan& plan);
// For each tensor that is made. It looks at the process only now and then.
void watch_heap(Bytes allocated);
// For a dry run on this thread, whose tensors take no memory. Returns what was in force.
bool leave_heap_alone(bool leaves);
bool is_heap_left_alone();
// A tensor has left the heap for a file. If it had been there for long, less is alive from now on.
void note_moved_out(Bytes bytes, bool was_resident);
// Offloaded tensors that are paged in need the room that the heap's holes take.
void note_paged(Bytes change);

}  // namespace remate
