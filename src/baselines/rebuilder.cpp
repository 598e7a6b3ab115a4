#include "baselines/rebuilder.hpp"

#include <algorithm>

#include "graph/structure.hpp"

namespace remate {

Rebuilder::Rebuilder(const Problem& problem, const Forward& forward, std::vector<bool> kept,
                     Limits limits)
    : problem_(problem),
      limits_(limits),
      held_(std::move(kept)),
      may_repeat_(problem.ops.size()),
      visited_(problem.ops.size()) {
  for (OpId op = 0; op < forward.end; ++op) {
    may_repeat_[op] = !problem.ops[op].runs_once;
    run(op);
  }
  if (forward.last_on_trunk == no_op) return;
  for (const OpId op : missing_ancestors(problem.ops[forward.last_on_trunk].outputs)) {
    hold(problem.ops[op].outputs);
  }
}

bool Rebuilder::is_missing(TensorId tensor) const {
  return !held_[tensor] && may_repeat_[problem_.tensors[tensor].producer];
}

std::vector<TensorId> Rebuilder::missing_inputs(OpId op) const {
  std::vector<TensorId> missing;
  for (const Input& input : problem_.ops[op].inputs) {
    if (is_missing(input.tensor)) missing.push_back(input.tensor);
  }
  return missing;
}

std::vector<TensorId> Rebuilder::rebuild(std::span<const TensorId> tensors) {
  std::vector<TensorId> made;
  for (const OpId id : missing_ancestors(tensors)) {
    const Problem::Op& op = problem_.ops[id];
    steps_.push_back(id);
    overhead_ += op.cost;
    made.insert(made.end(), op.outputs.begin(), op.outputs.end());
  }
  return made;
}

void Rebuilder::hold(std::span<const TensorId> tensors) {
  for (const TensorId tensor : tensors) held_[tensor] = true;
}

void Rebuilder::drop(std::span<const TensorId> tensors) {
  for (const TensorId tensor : tensors) held_[tensor] = false;
}

bool Rebuilder::run(OpId op) {
  steps_.push_back(op);
  for (const Precedence rule : problem_.ops[op].earlier) {
    if (rule.kind == Precedence::Kind::every_run) may_repeat_[rule.op] = false;
  }
  return steps_.size() <= limits_.steps && overhead_ <= limits_.overhead;
}

std::vector<OpId> Rebuilder::missing_ancestors(std::span<const TensorId> tensors) {
  std::vector<OpId> ops;
  const auto want = [&](TensorId tensor) {
    const OpId producer = problem_.tensors[tensor].producer;
    if (!is_missing(tensor) || visited_[producer]) return;
    visited_[producer] = true;
    ops.push_back(producer);
  };
  std::ranges::for_each(tensors, want);
  for (std::size_t next = 0; next < ops.size();) {
    for (const Input& input : problem_.ops[ops[next++]].inputs) want(input.tensor);
  }
  for (const OpId op : ops) visited_[op] = false;
  std::ranges::reverse(ops);  // a chain is now sorted already
  if (!std::ranges::is_sorted(ops)) std::ranges::sort(ops);
  return ops;
}

std::optional<Steps> keep_tensors(const Problem& problem, const Forward& forward,
                                  std::vector<bool> kept, Limits limits) {
  Rebuilder schedule(problem, forward, std::move(kept), limits);
  for (OpId op = forward.end; op < problem.op_count(); ++op) {
    schedule.hold(schedule.rebuild(schedule.missing_inputs(op)));
    if (!schedule.run(op)) return std::nullopt;
  }
  return schedule.finish();
}

std::optional<Steps> keep_nothing(const Problem& problem, const Forward& forward, Limits limits) {
  Rebuilder schedule(problem, forward, std::vector(problem.tensors.size(), true), limits);
  std::vector<TensorId> at_hand;
  for (OpId op = 0; op < forward.end; ++op) {
    for (const TensorId output : problem.ops[op].outputs) {
      // What the forward pass's last op reads and makes is still there when the next op starts.
      const bool fresh = op + 1 == forward.end || forward.last_read[output] + 1 == forward.end;
      if (fresh) at_hand.push_back(output);
    }
    schedule.drop(problem.ops[op].outputs);
  }
  schedule.hold(at_hand);
  for (OpId op = forward.end; op < problem.op_count(); ++op) {
    if (!schedule.missing_inputs(op).empty()) {
      schedule.drop(at_hand);
      at_hand = schedule.missing_inputs(op);
      schedule.rebuild(at_hand);
      schedule.hold(at_hand);
    }
    if (!schedule.run(op)) return std::nullopt;
  }
  return schedule.finish();
}

}  // namespace remate
