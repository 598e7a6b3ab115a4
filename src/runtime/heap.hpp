// Makes the process's memory follow its tensors' on the CPU. These do nothing outside glibc.
#pragma once

#include "remate/graph.hpp"

namespace remate {

// Hands the heap's free pages back to the system.
void trim_heap();

// glibc keeps freed blocks of up to 32 MiB, and the holes between them can add more than half to a
// step's memory. If a step that allocates `step_bytes` has no room for that, large blocks are
// mapped and unmapped one by one from now on. That costs page faults, and is not undone. If it has,
// the heap stops shrinking within a step: a plan frees and allocates in turn, and would pay for
// fresh pages each time.
void fit_heap_to(Bytes step_bytes);

}  // namespace remate
