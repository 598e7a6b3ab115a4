// Adds offloading to a step's graph, and turns the moves of its plans into scripts.
//
// The planner's graph has the user's forward as one op. But moves are made between its calls, so
// they are placed on a second graph, which has forward unrolled as it ran.
#pragma once

#include "tape/step_graph.hpp"

namespace remate::tape {

// Gives each movable resident its own tensor, and splits the optimizer's step into its updates.
Graph with_movables(Graph graph, const StepGraph& source);

// Adds moves to the schedule's program. With `is_cautious`, as much as possible stays offloaded.
Schedule with_moves(Schedule schedule, const StepGraph& source, const Forward& forward,
                    bool is_cautious);

}  // namespace remate::tape
