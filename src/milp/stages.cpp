#include "milp/stages.hpp"

#include <algorithm>

#include "graph/structure.hpp"

namespace remate {

Stages::Stages(const Problem& problem)
    : problem_(problem), last_run_(problem.ops.size()), last_read_(problem.tensors.size(), no_op) {
  for (OpId id = count() - 1; id >= 0; --id) {
    const Problem::Op& op = problem.ops[id];
    OpId useful = id;
    for (const TensorId output : op.outputs) {
      const Problem::Tensor& tensor = problem.tensors[output];
      if (tensor.bytes == 0) continue;  // it is held for free
      OpId& last = last_read_[output];
      for (const OpId reader : tensor.readers) last = std::max(last, last_run_[reader]);
      if (tensor.is_output) last = count();
      useful = std::max(useful, last);
    }
    OpId allowed = op.runs_once ? id : count() - 1;
    for (const Precedence rule : op.later) {
      if (rule.kind == Precedence::Kind::every_run) allowed = std::min(allowed, rule.op);
    }
    last_run_[id] = std::min(useful, allowed);
  }
}

bool Stages::may_hold(OpId stage, TensorId tensor) const {
  return problem_.tensors[tensor].producer < stage && stage <= last_read_[tensor];
}

Steps Stages::schedule(const Matrix& repeats) const {
  std::vector<bool> awaited;
  for (const Problem::Tensor& tensor : problem_.tensors) {
    awaited.push_back(tensor.is_output && tensor.bytes > 0);
  }
  const auto is_awaited = [&](TensorId tensor) { return awaited[tensor]; };
  Steps steps;
  for (OpId stage = count() - 1; stage >= 0; --stage) {
    for (OpId id = stage; id >= 0; --id) {
      const Problem::Op& op = problem_.ops[id];
      const bool runs = id == stage || (repeats[stage][id] && may_run(stage, id) &&
                                        std::ranges::any_of(op.outputs, is_awaited));
      if (!runs) continue;
      steps.push_back(id);
      for (const TensorId output : op.outputs) awaited[output] = false;
      for (const Input& input : op.inputs) {
        awaited[input.tensor] = problem_.tensors[input.tensor].bytes > 0;
      }
    }
  }
  std::ranges::reverse(steps);
  return steps;
}

Steps Stages::complete(const Matrix& held) const {
  Matrix repeats(count(), std::vector<bool>(count()));
  std::vector<bool> awaited(problem_.tensors.size());
  for (TensorId id = 0; id < problem_.tensor_count(); ++id) {
    awaited[id] = problem_.tensors[id].is_output;
  }
  for (OpId stage = count() - 1; stage >= 0; --stage) {
    const auto is_missing = [&](TensorId tensor) {
      return awaited[tensor] && may_hold(stage, tensor) && !held[stage][tensor];
    };
    for (OpId id = stage; id >= 0; --id) {
      const Problem::Op& op = problem_.ops[id];
      if (id < stage && !(may_run(stage, id) && std::ranges::any_of(op.outputs, is_missing))) {
        continue;
      }
      repeats[stage][id] = true;
      for (const TensorId output : op.outputs) awaited[output] = false;
      for (const Input& input : op.inputs) awaited[input.tensor] = true;
    }
  }
  return schedule(repeats);
}

Steps Stages::restage(const Steps& steps) const {
  Matrix repeats(count(), std::vector<bool>(count()));
  OpId stage = 0;
  for (const OpId op : steps) {
    if (op >= stage) {
      stage = op + 1;
    } else {
      repeats[std::min(stage, count() - 1)][op] = true;
    }
  }
  return schedule(repeats);
}

Problem in_plain_order(Problem problem) {
  for (OpId op = 1; op < problem.op_count(); ++op) {
    problem.ops[op - 1].later.push_back({op});
    problem.ops[op].earlier.push_back({op - 1});
  }
  return problem;
}

}  // namespace remate
