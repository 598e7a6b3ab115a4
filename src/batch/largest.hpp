// The largest size that fits a budget, where each try is slow and memory grows about linearly.
#pragma once

#include <functional>

#include "remate/graph.hpp"

namespace remate {

struct SizeTry {
  std::int64_t size = 0;
  Bytes bytes = 0;
};

// Returns a size from 1 to `most` that was seen to fit, within about 2% of the largest, or else 0.
std::int64_t largest_within(Bytes budget, SizeTry known, std::int64_t most,
                            const std::function<Bytes(std::int64_t)>& bytes_at);

}  // namespace remate
