// Adds offloading to a step's graph, and turns the moves of its plans into scripts.
//
// The planner's graph has the user's forward as one op. But moves are made between its calls, so
// they are placed on a second graph, which has forward unrolled as it ran.
#pragma once

#include "tape/step_graph.hpp"

namespace remate::tape {

// The movable residents become tensors of their own, and the optimizer's step a row of updates.
Graph with_movables(Graph graph, const StepGraph& source);

// Gives the schedule's program its moves. A `cautious` one keeps as much away as it can.
Schedule with_moves(Schedule schedule, const StepGraph& source, const Forward& forward,
                    bool is_cautious);

}  // namespace remate::tape
