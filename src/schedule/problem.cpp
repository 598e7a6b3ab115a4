#include "schedule/problem.hpp"

#include <algorithm>

#include "graph/structure.hpp"

namespace remate {
namespace {

void require(Problem& problem, OpId earlier, OpId later,
             Precedence::Kind kind = Precedence::Kind::first_run) {
  if (earlier == no_op || earlier == later) return;
  problem.ops[earlier].later.push_back({later, kind});
  problem.ops[later].earlier.push_back({earlier, kind});
}

void add_edges(const Graph& graph, OpId id, Problem& problem) {
  const Op& source = graph.ops[id];
  Problem::Op& op = problem.ops[id];
  op.outputs = source.outputs;
  for (const TensorId output : source.outputs) op.output_bytes += graph.tensors[output].bytes;
  for (const TensorId input : source.inputs) {
    Problem::Tensor& tensor = problem.tensors[input];
    if (tensor.producer == no_op || (!tensor.readers.empty() && tensor.readers.back() == id)) {
      continue;
    }
    tensor.readers.push_back(id);
    const auto pair = std::ranges::find(source.reuses, input, &Reuse::input);
    const Bytes room = pair == source.reuses.end() ? 0 : graph.tensors[pair->output].bytes;
    op.inputs.push_back({input, std::min(room, tensor.bytes)});
  }
}

void add_barriers(const Graph& graph, Problem& problem) {
  OpId barrier = no_op;
  for (OpId id = 0; id < problem.op_count(); ++id) {
    require(problem, barrier, id);
    if (!graph.ops[id].barrier) continue;
    for (OpId earlier = barrier + 1; earlier < id; ++earlier) require(problem, earlier, id);
    barrier = id;
  }
}

// Writers stay in order, so a reader need only be tied to the nearest one on each side.
void add_overwrites(const Graph& graph, Problem& problem) {
  std::vector<OpId> writer(graph.tensors.size(), no_op);
  std::vector<std::vector<OpId>> readers_since(graph.tensors.size());
  for (OpId id = 0; id < problem.op_count(); ++id) {
    for (const TensorId input : graph.ops[id].inputs) {
      if (problem.tensors[input].producer != no_op) continue;
      require(problem, writer[input], id);
      readers_since[input].push_back(id);
    }
    for (const TensorId tensor : graph.ops[id].overwrites) {
      for (const OpId reader : readers_since[tensor])
        require(problem, reader, id, Precedence::Kind::every_run);
      readers_since[tensor].clear();
      require(problem, writer[tensor], id, Precedence::Kind::courtesy);
      writer[tensor] = id;
    }
  }
}

void normalize_costs(Problem& problem) {
  double total = 0;
  for (const Problem::Op& op : problem.ops) total += op.cost;
  if (total == 0) return;
  for (Problem::Op& op : problem.ops) op.cost /= total;
}

}  // namespace

Problem make_problem(const Graph& graph) {
  Problem problem{.resident_bytes = resident_bytes(graph)};
  const std::vector<OpId> producer = producers(graph);
  problem.tensors.resize(graph.tensors.size());
  for (TensorId id = 0; id < problem.tensor_count(); ++id) {
    problem.tensors[id].producer = producer[id];
    if (producer[id] != no_op) problem.tensors[id].bytes = graph.tensors[id].bytes;
  }
  for (const TensorId output : graph.outputs) problem.tensors[output].is_output = true;

  problem.ops.resize(graph.ops.size());
  for (OpId id = 0; id < problem.op_count(); ++id) {
    const Op& op = graph.ops[id];
    problem.ops[id].cost = op.cost;
    problem.ops[id].workspace = op.workspace;
    problem.ops[id].runs_once = op.runs_once();
    add_edges(graph, id, problem);
    for (const OpId earlier : op.after) require(problem, earlier, id);
  }
  add_barriers(graph, problem);
  add_overwrites(graph, problem);
  normalize_costs(problem);
  return problem;
}

Problem with_structural_costs(Problem problem) {
  for (Problem::Op& op : problem.ops) {
    op.cost = static_cast<double>(op.output_bytes);
    for (const Input& input : op.inputs) op.cost += problem.tensors[input.tensor].bytes;
  }
  normalize_costs(problem);
  // A fifth of the cost is for starting ops, whatever their size.
  for (Problem::Op& op : problem.ops) op.cost += 0.25 / problem.op_count();
  normalize_costs(problem);
  return problem;
}

Bytes least_memory(const Problem& problem, OpId id) {
  const Problem::Op& op = problem.ops[id];
  Bytes bytes = problem.resident_bytes + op.output_bytes + op.workspace;
  for (const Input& input : op.inputs) bytes += problem.tensors[input.tensor].bytes - input.reused;
  return bytes;
}

Bytes largest_op_memory(const Problem& problem) {
  Bytes bytes = problem.resident_bytes;
  for (OpId op = 0; op < problem.op_count(); ++op) {
    bytes = std::max(bytes, least_memory(problem, op));
  }
  return bytes;
}

std::vector<Bytes> memory_by_step(const Problem& problem, std::span<const OpId> steps) {
  // The pass runs backwards, so that it meets each copy's last read first.
  std::vector<bool> held;
  Bytes level = problem.resident_bytes;
  for (const Problem::Tensor& tensor : problem.tensors) {
    held.push_back(tensor.is_output);
    if (tensor.is_output) level += tensor.bytes;
  }
  std::vector<Bytes> memory(steps.size());
  for (std::size_t step = steps.size(); step-- > 0;) {
    const Problem::Op& op = problem.ops[steps[step]];
    for (const TensorId output : op.outputs) {
      if (held[output]) level -= problem.tensors[output].bytes;
      held[output] = false;
    }
    Bytes own = op.output_bytes + op.workspace;
    for (const Input& input : op.inputs) {
      if (held[input.tensor]) continue;
      held[input.tensor] = true;
      level += problem.tensors[input.tensor].bytes;
      own -= input.reused;
    }
    memory[step] = level + own;
  }
  return memory;
}

}  // namespace remate
