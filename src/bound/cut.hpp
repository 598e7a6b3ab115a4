// A lower bound on the overhead of every plan, from one moment in it: the first run of an op that
// is called the pivot.
//
// When the pivot first runs, each tensor that is still needed is either held or made again later,
// and what is held must fit. With a price on held bytes, the cheapest choice is a minimum cut:
//
//   source --cost--> op --price x bytes--> tensor --> the ops that read it
//                                                 \-> sink, if it is needed after the pivot
//
// The ops on the sink's side run again. Any flow at any price, less the price of the room that the
// budget leaves, is a bound, so stopping early only weakens it.
//
// For example, the pivot p must follow f and g, and k reads the outputs of all three. The budget
// leaves room for 4 bytes beside p's own memory. At a price of 1 for each byte:
//
//   op   cost   output    to hold it   the cheaper choice
//   f    1      4 bytes   4 x 1 = 4    run f again, for 1
//   g    6      4 bytes   4 x 1 = 4    hold the output, for 4
//
// The cut is 1 + 4 = 5 and the room is worth 4 x 1, so every plan pays at least 5 - 4 = 1 extra.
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
  double price = 0;      // of a byte: the last one tried in the search for the highest bound

  // The best choices just over and just under the budget, if the budget divides them.
  std::vector<Cut> cuts;
};

PivotBound bound_at(const Problem& problem, OpId pivot, Bytes budget,
                    const std::function<bool()>& should_stop);

}  // namespace remate
