// Folds views and in-place ops away, turning a framework's nodes and values into a graph's ops and
// tensors. A planner can then take each tensor for a block of memory with fixed contents:
//
//   nodes           ops
//   a = conv(x)     conv:  x -> a
//   v = view(a)     none: reading v is reading a's storage
//   relu_(v)        relu_: a -> a', where a' may reuse the bytes of a
//   y = sum(a)      sum:   a' -> y, since a's storage now holds a'
//
// A view takes no memory, and is rebuilt where it is read. A write makes a new tensor, so the
// contents before and after it can each be recomputed: a by conv, and a' by conv and relu_. A write
// to a resident, such as a weight, makes no tensor, and its op runs exactly once.
#pragma once

#include <vector>

#include "capture/builder.hpp"

namespace remate {

// Fills in the graph and the sources of a capture that has its nodes, values and residents.
void fold(Capture& capture, const std::vector<ValueId>& kept);

}  // namespace remate
