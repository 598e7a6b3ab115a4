// Stored plans carry this hash, so what it covers and how never changes.
#include "graph/hash.hpp"
#include "remate/graph.hpp"

namespace remate {

std::string fingerprint(const Graph& graph) {
  Hash hash;
  hash.add(std::ssize(graph.tensors));
  for (const Tensor& tensor : graph.tensors) hash.add(tensor.bytes);
  hash.add(std::ssize(graph.ops));
  for (const Op& op : graph.ops) {
    hash.add(op.inputs);
    hash.add(op.outputs);
    hash.add(op.workspace);
    hash.add(op.recomputable ? 1 : 0);
    hash.add(op.after);
    hash.add(op.overwrites);
    hash.add(op.barrier ? 1 : 0);
    hash.add(std::ssize(op.reuses));
    for (const Reuse& reuse : op.reuses) {
      hash.add(reuse.output);
      hash.add(reuse.input);
    }
  }
  hash.add(graph.outputs);
  if (graph.bandwidth) {
    for (const Tensor& tensor : graph.tensors) hash.add(tensor.movable ? 1 : 0);
  }
  return hash.hex();
}

}  // namespace remate
