// Graphs for tests.
#pragma once

#include <cstdint>
#include <string>
#include <vector>

#include "remate/graph.hpp"

namespace remate {

// Tensors are named t0, t1... and ops op0, op1...
Graph make_graph(const std::vector<Bytes>& sizes, std::vector<Op> ops,
                 std::vector<TensorId> outputs = {});

// Forward ops make activations 1 to n of 1000 bytes from the resident activation 0. Backward op i
// reads activation i - 1 and a gradient. Every op costs 1.
Graph chain_graph(int layers);

// A chain whose layers have weights as large as an activation, which are updated at the very end.
Graph updated_chain_graph(int layers);

// Any key of the format may appear, and so may every odd case that it allows. Costs are whole.
Graph random_graph(int op_count, std::uint64_t seed);

}  // namespace remate
