// Cuts an optimizer's step into chunks, so that only a part of its state is needed at a time.
#pragma once

#include <utility>
#include <vector>

#include "remate/graph.hpp"

namespace remate {

// The position of a chunk's first parameter in its group, and the position after its last.
using Chunk = std::pair<std::size_t, std::size_t>;

// Takes the parameters' sizes in each group, and returns each group's chunks. A parameter is never
// split. Neighbours may always share a chunk up to `least_bytes`, below which a move is not worth
// it.
std::vector<std::vector<Chunk>> update_chunks(const std::vector<std::vector<Bytes>>& groups,
                                              Bytes least_bytes);

}  // namespace remate
