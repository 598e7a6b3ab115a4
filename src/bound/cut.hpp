// A lower bound on the overhead of every plan, from one moment in it.
//
// When the pivot first runs, each tensor that is still needed is either held or made again later,
// and what is held must fit. With a price on held bytes, the cheapest choice is a minimum cut:
//
//   source --cost--> op --price x bytes--> tensor --> the ops that read it
//                                                 \-> sink, if it is needed after the pivot
//
// The ops on the sink's side run again. Any flow at any price, less the price of the room that the
// budget leaves, is a bound, so stopping early only weakens it.
#pragma once

#include <functional>
#include <vector>

#include "schedule/problem.hpp"

namespace remate {

// One choice of what to hold at the pivot.
struct Cut {
  std::vector<bool> runs_again;  // for each op
  double cost = 0;
  Bytes peak_bytes = 0;  // at the pivot
};

struct PivotBound {
  OpId pivot = 0;
  Bytes peak_bytes = 0;  // no plan has a lower peak
  double overhead = 0;   // no plan within the budget has a lower overhead
  double price = 0;      // of a byte, where the bound is highest

  // The best choices just over and just under the budget, if the budget divides them.
  std::vector<Cut> cuts;
};

PivotBound bound_at(const Problem& problem, OpId pivot, Bytes budget,
                    const std::function<bool()>& should_stop);

}  // namespace remate
