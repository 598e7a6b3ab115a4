#include "baselines/forward.hpp"

#include <algorithm>
#include <numeric>

#include "graph/structure.hpp"

namespace remate {
namespace {

// An activation is read soon after it is made, and again by the backward pass. Counting tensors
// between two reads leaves out the gradients that pile up for the update.
OpId infer_end(const Problem& problem) {
  std::vector<int> waiting(problem.ops.size() + 1);
  for (const Problem::Tensor& tensor : problem.tensors) {
    if (tensor.readers.size() < 2) continue;
    ++waiting[tensor.readers.front() + 1];
    --waiting[tensor.readers.back() + 1];
  }
  std::partial_sum(waiting.begin(), waiting.end(), waiting.begin());
  return static_cast<OpId>(std::ranges::max_element(waiting) - waiting.begin());
}

OpId find_end(const Graph& graph, const Problem& problem) {
  if (std::ranges::count(graph.ops, Phase::backward, &Op::phase) == 0) return infer_end(problem);
  // The last forward op, not the first backward one: a constant of the backward pass may lead.
  const auto last =
      std::ranges::find(graph.ops.rbegin(), graph.ops.rend(), Phase::forward, &Op::phase);
  if (last != graph.ops.rend()) return static_cast<OpId>(graph.ops.rend() - last);
  return static_cast<OpId>(std::ranges::find(graph.ops, Phase::backward, &Op::phase) -
                           graph.ops.begin());
}

// The trunk is the path through the forward pass that makes the most bytes.
std::vector<OpId> find_trunk(const Problem& problem, OpId end) {
  std::vector<Bytes> weight(end);
  std::vector<OpId> previous(end, no_op);
  OpId last = 0;
  for (OpId id = 0; id < end; ++id) {
    for (const Input& input : problem.ops[id].inputs) {
      const OpId parent = problem.tensors[input.tensor].producer;
      if (weight[parent] <= weight[id]) continue;
      weight[id] = weight[parent];
      previous[id] = parent;
    }
    weight[id] += problem.ops[id].output_bytes;
    if (weight[id] >= weight[last]) last = id;
  }
  std::vector<OpId> trunk;
  for (OpId id = last; id != no_op; id = previous[id]) trunk.push_back(id);
  std::ranges::reverse(trunk);
  return trunk;
}

// Only a path that leaves the trunk and joins it again is a bypass. An attention mask that every
// layer reads is none, and neither is a dead end such as a running mean.
Cuts find_articulation(const Problem& problem, const std::vector<OpId>& trunk) {
  const int length = static_cast<int>(trunk.size());
  std::vector<int> left_at(trunk.back() + 1, length);  // the earliest place on the trunk
  std::vector<int> bypasses(length + 1);
  for (int place = 0, id = trunk.front(); id <= trunk.back(); ++id) {
    for (const Input& input : problem.ops[id].inputs) {
      left_at[id] = std::min(left_at[id], left_at[problem.tensors[input.tensor].producer]);
    }
    if (id != trunk[place]) continue;
    if (left_at[id] < place) {
      ++bypasses[left_at[id] + 1];
      --bypasses[place];
    }
    left_at[id] = place++;
  }
  std::partial_sum(bypasses.begin(), bypasses.end(), bypasses.begin());
  Cuts cuts;
  for (int place = 0; place + 1 < length; ++place) {
    if (bypasses[place] == 0) cuts.push_back(trunk[place]);
  }
  return cuts;
}

}  // namespace

Forward find_forward(const Graph& graph, const Problem& problem) {
  Forward forward{.end = find_end(graph, problem),
                  .last_on_trunk = no_op,
                  .last_read = std::vector(problem.tensors.size(), no_op)};
  if (forward.end == 0) return forward;
  for (OpId id = 0; id < forward.end; ++id) {
    for (const Input& input : problem.ops[id].inputs) forward.last_read[input.tensor] = id;
  }
  const std::vector<OpId> trunk = find_trunk(problem, forward.end);
  forward.last_on_trunk = trunk.back();
  forward.articulation = find_articulation(problem, trunk);
  const auto passes_on = [&](TensorId tensor) { return forward.last_read[tensor] != no_op; };
  for (OpId id = 0; id < trunk.back(); ++id) {
    if (std::ranges::any_of(problem.ops[id].outputs, passes_on)) forward.linear.push_back(id);
  }
  return forward;
}

std::vector<bool> kept_at(const Problem& problem, const Forward& forward, const Cuts& cuts) {
  std::vector<bool> kept(problem.tensors.size());
  OpId id = 0;
  for (const OpId cut : cuts) {
    for (; id <= cut; ++id) {
      for (const TensorId output : problem.ops[id].outputs) {
        kept[output] = forward.last_read[output] > cut;
      }
    }
  }
  return kept;
}

}  // namespace remate
