#include "graph/structure.hpp"

#include <numeric>

namespace remate {

std::vector<OpId> producers(const Graph& graph) {
  std::vector<OpId> result(graph.tensors.size(), no_op);
  for (OpId op = 0; op < std::ssize(graph.ops); ++op) {
    for (const TensorId output : graph.ops[op].outputs) result[output] = op;
  }
  return result;
}

std::vector<std::vector<OpId>> readers(const Graph& graph) {
  std::vector<std::vector<OpId>> result(graph.tensors.size());
  for (OpId op = 0; op < std::ssize(graph.ops); ++op) {
    for (const TensorId input : graph.ops[op].inputs) {
      if (result[input].empty() || result[input].back() != op) result[input].push_back(op);
    }
  }
  return result;
}

Bytes resident_bytes(const Graph& graph) {
  const std::vector<OpId> producer = producers(graph);
  Bytes total = 0;
  for (TensorId tensor = 0; tensor < std::ssize(graph.tensors); ++tensor) {
    if (producer[tensor] == no_op) total += graph.tensors[tensor].bytes;
  }
  return total;
}

std::vector<OpId> plain_steps(const Graph& graph) {
  std::vector<OpId> steps(graph.ops.size());
  std::iota(steps.begin(), steps.end(), 0);
  return steps;
}

}  // namespace remate
