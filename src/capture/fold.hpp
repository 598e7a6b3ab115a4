// From nodes and values to ops and tensors.
#pragma once

#include <vector>

#include "capture/builder.hpp"

namespace remate {

// Fills in the graph and the sources of a capture that has its nodes, values and residents.
void fold(Capture& capture, const std::vector<ValueId>& kept);

}  // namespace remate
