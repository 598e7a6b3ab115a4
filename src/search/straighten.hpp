// Undoes the shifts that a search made for no gain.
#pragma once

#include <functional>

#include "schedule/problem.hpp"

namespace remate {

// The same runs, as near to `order` as `limit` allows, with each repeat just before it is needed.
// Costs do not show it, but an op is faster right after its producer, while the cache is warm.
Steps straighten(const Problem& problem, const Steps& steps, const Steps& order, Bytes limit,
                 const std::function<bool()>& must_stop);

}  // namespace remate
