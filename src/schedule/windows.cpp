#include "schedule/windows.hpp"

namespace remate {

std::vector<Step> window_starts(const Graph& graph, std::span<const OpId> steps) {
  const Simulation simulation = simulate(graph, steps);
  std::vector<Bytes> freed(steps.size() + 1);
  std::vector<bool> has_unread_output(steps.size());
  for (const Copy& copy : simulation.copies) {
    const Bytes bytes = graph.tensors[copy.tensor].bytes;
    freed[copy.last] += bytes;
    if (copy.first == copy.last && bytes > 0) has_unread_output[copy.first] = true;
  }

  std::vector<Step> starts;
  Bytes alive = simulation.resident_bytes;
  Bytes most = 0;  // the most bytes that the current window may hold
  bool is_closed = true;
  for (Step step = 0; step < std::ssize(steps); ++step) {
    const Op& op = graph.ops[steps[step]];
    Bytes made = 0;
    for (const TensorId output : op.outputs) made += graph.tensors[output].bytes;
    // An executor frees an unread output only after it has told other threads that the op is done.
    const bool has_effect = op.barrier || (!op.recomputable && op.overwrites.empty());
    const bool is_alone = has_effect || has_unread_output[step];
    if (is_closed || is_alone || most + made + op.workspace > simulation.peak_bytes) {
      starts.push_back(step);
      most = alive;
    }
    most += made + op.workspace;
    alive += made - freed[step];
    is_closed = is_alone;
  }
  return starts;
}

}  // namespace remate
