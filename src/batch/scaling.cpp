#include "batch/scaling.hpp"

#include <fmt/format.h>

#include <algorithm>
#include <cmath>
#include <unordered_map>

#include "graph/limits.hpp"
#include "graph/structure.hpp"
#include "graph/text.hpp"
#include "remate/errors.hpp"
#include "report/occupancy.hpp"

namespace remate {
namespace {

using Capture = std::pair<const BatchSize, Graph>;

constexpr double most_unmatched_share = 0.05;

void check_batch(BatchSize batch) {
  if (batch >= 1 && batch <= max_batch) return;
  throw InputError(fmt::format("a batch size must be from 1 to {}, not {}", max_batch, batch));
}

// For each item, the one of `others` with its name, or null. Items of one name pair off by size.
template <typename Item>
std::vector<const Item*> counterparts(const std::vector<Item>& items,
                                      const std::vector<Item>& others, Bytes Item::*size) {
  const auto by_name = [&](const std::vector<Item>& list) {
    std::unordered_map<std::string_view, std::vector<const Item*>> groups;
    for (const Item& item : list) groups[item.name].push_back(&item);
    for (auto& [name, group] : groups) std::ranges::stable_sort(group, std::greater(), size);
    return groups;
  };
  auto theirs = by_name(others);
  std::vector<const Item*> found(items.size());
  for (const auto& [name, group] : by_name(items)) {
    for (std::size_t at = 0; at < std::min(group.size(), theirs[name].size()); ++at) {
      found[group[at] - items.data()] = theirs[name][at];
    }
  }
  return found;
}

// A few ops may differ: a front end folds those that are small at one size into constants.
void check_alike(const Capture& one, const Capture& other) {
  const std::vector<Op>& ops = one.second.ops;
  const std::vector<const Op*> found = counterparts(ops, other.second.ops, &Op::workspace);
  if (std::ranges::count(found, nullptr) <= most_unmatched_share * ops.size()) return;
  throw InputError(fmt::format(
      "the step's ops change with the batch size, so its memory cannot be extrapolated: a batch of "
      "{} has op {}, and a batch of {} does not",
      one.first, quote(ops[std::ranges::find(found, nullptr) - found.begin()].name), other.first));
}

template <typename Predicate>
bool touches(const Op& op, const Predicate& is_chosen) {
  return std::ranges::any_of(op.inputs, is_chosen) || std::ranges::any_of(op.outputs, is_chosen);
}

// Marks the tensors that are made from the batch, or all produced ones if no batch is named.
std::vector<bool> follows_from_batch(const Graph& graph) {
  std::vector<bool> follows(graph.tensors.size());
  for (std::size_t id = 0; id < follows.size(); ++id) {
    follows[id] = is_made_of_batch(graph.tensors[id].name);
  }
  const bool is_named = std::find(follows.begin(), follows.end(), true) != follows.end();
  for (const Op& op : graph.ops) {
    const bool reads = std::ranges::any_of(op.inputs, [&](TensorId id) { return follows[id]; });
    for (const TensorId output : op.outputs) follows[output] = reads || op.barrier || !is_named;
  }
  return follows;
}

// The weights' gradients, and the partial sums and copies that lead to them.
std::vector<bool> shaped_like_weights(const Graph& graph) {
  const std::vector<OpId> producer = producers(graph);
  const auto is_gradient = [&](TensorId id) {
    return producer[id] != no_op && graph.ops[producer[id]].phase == Phase::backward;
  };
  std::vector<bool> fixed(graph.tensors.size());
  for (const TensorId output : graph.outputs) fixed[output] = is_gradient(output);
  for (auto op = graph.ops.rbegin(); op != graph.ops.rend(); ++op) {
    const bool updates = op->phase == Phase::update;
    for (const TensorId output : op->outputs) fixed[output] = fixed[output] || updates;
    for (const TensorId input : op->inputs) {
      const bool passes_on = op->outputs.size() == 1 && fixed[op->outputs[0]] &&
                             graph.tensors[op->outputs[0]].bytes == graph.tensors[input].bytes;
      if (is_gradient(input) && (updates || passes_on)) fixed[input] = true;
    }
  }
  return fixed;
}

}  // namespace

BatchScaling::BatchScaling(const std::map<BatchSize, Graph>& captures) {
  if (captures.size() < 2) {
    throw InputError("extrapolating needs graphs at two batch sizes or more");
  }
  const Capture& last = *captures.rbegin();
  for (const Capture& capture : captures) {
    check_batch(capture.first);
    validate(capture.second);
    check_alike(capture, last);
    check_alike(last, capture);
  }
  const Capture& first = *captures.begin();
  const Capture& previous = *std::next(captures.rbegin());
  graph_ = last.second;
  batch_ = last.first;
  previous_batch_ = previous.first;

  const auto slope = [](Bytes rise, BatchSize run) {
    return static_cast<double>(std::max<Bytes>(0, rise)) / static_cast<double>(run);
  };
  const BatchSize run = batch_ - previous_batch_;
  const std::vector<OpId> producer = producers(graph_);
  const auto before = counterparts(graph_.tensors, previous.second.tensors, &Tensor::bytes);
  const auto at_first = counterparts(graph_.tensors, first.second.tensors, &Tensor::bytes);
  for (std::size_t id = 0; id < graph_.tensors.size(); ++id) {
    const Bytes bytes = graph_.tensors[id].bytes;
    if (before[id] == nullptr) {
      tensors_.push_back({producer[id] == no_op ? 0 : slope(bytes, batch_)});
      continue;
    }
    Growth& growth = tensors_.emplace_back(Growth{slope(bytes - before[id]->bytes, run)});
    if (captures.size() == 2 || at_first[id] == nullptr) continue;
    const double earlier =
        slope(before[id]->bytes - at_first[id]->bytes, previous_batch_ - first.first);
    const double bend = (growth.slope - earlier) / (batch_ - first.first);
    if (bend >= 1) growth.bend = bend;  // less than a byte is rounding
  }
  // Kernels switch algorithms, so three workspaces lie on no meaningful curve.
  const auto ops_before = counterparts(graph_.ops, previous.second.ops, &Op::workspace);
  for (std::size_t id = 0; id < graph_.ops.size(); ++id) {
    const Bytes bytes = graph_.ops[id].workspace;
    workspaces_.push_back({ops_before[id] == nullptr
                               ? slope(bytes, batch_)
                               : slope(bytes - ops_before[id]->workspace, run)});
  }
}

BatchScaling::BatchScaling(const Graph& graph, BatchSize batch) : graph_(graph), batch_(batch) {
  check_batch(batch);
  validate(graph);
  const std::vector<bool> follows = follows_from_batch(graph);
  const std::vector<bool> fixed = shaped_like_weights(graph);
  for (std::size_t id = 0; id < graph.tensors.size(); ++id) {
    const Bytes bytes = graph.tensors[id].bytes;
    const bool is_sum = is_made_of_batch(graph.tensors[id].name);
    const bool grows = follows[id] && !fixed[id] && (is_sum || bytes % batch == 0);
    tensors_.push_back({grows ? static_cast<double>(bytes) / batch : 0});
  }
  Bytes casts = 0;  // the caller's own code may hold all that is made of weights alone
  for (const Op& op : graph.ops) {
    for (const TensorId id : op.outputs) casts += follows[id] ? 0 : graph.tensors[id].bytes;
  }
  // A kernel's workspace is taken to hold a copy of its weights first.
  for (const Op& op : graph.ops) {
    bool grows = op.barrier && op.phase == Phase::forward;
    Bytes rest = op.workspace - (grows ? std::min(op.workspace, casts) : 0);
    for (const auto* ids : {&op.inputs, &op.outputs}) {
      for (const TensorId id : *ids) {
        grows = grows || tensors_[id].slope > 0;
        if (tensors_[id].slope == 0) rest -= std::min(rest, graph.tensors[id].bytes);
      }
    }
    workspaces_.push_back({grows ? static_cast<double>(rest) / batch : 0});
  }
}

Graph BatchScaling::at(BatchSize batch) const {
  Graph graph = graph_;
  // No sum may overflow, however large a batch the search tries.
  const Bytes most = max_total_bytes / (std::ssize(graph.tensors) + std::ssize(graph.ops) + 1);
  const auto grow = [&](Bytes& bytes, const Growth& growth) {
    const double change =
        (batch - batch_) * (growth.slope + growth.bend * (batch - previous_batch_));
    bytes += static_cast<Bytes>(std::clamp<double>(std::ceil(change), -bytes, most));
    bytes = std::min(bytes, most);
  };
  for (std::size_t id = 0; id < tensors_.size(); ++id) grow(graph.tensors[id].bytes, tensors_[id]);
  const auto grows = [&](TensorId id) { return tensors_[id].slope > 0; };
  for (std::size_t id = 0; id < workspaces_.size(); ++id) {
    Op& op = graph.ops[id];
    grow(op.workspace, workspaces_[id]);
    if (touches(op, grows)) {
      op.cost = std::min(max_op_cost, op.cost * batch / batch_);
    }
  }
  return graph;
}

Graph resize_probed(Graph probed, const Graph& before, const Graph& after, double factor) {
  const auto from = counterparts(probed.tensors, before.tensors, &Tensor::bytes);
  const auto to = counterparts(probed.tensors, after.tensors, &Tensor::bytes);
  const std::vector<OpId> producer = producers(probed);
  std::vector<bool> grows(probed.tensors.size());
  for (std::size_t id = 0; id < grows.size(); ++id) {
    Bytes& bytes = probed.tensors[id].bytes;
    const Bytes was = bytes;
    if (from[id] != nullptr && to[id] != nullptr && from[id]->bytes > 0) {
      bytes = std::llround(static_cast<long double>(was) * to[id]->bytes / from[id]->bytes);
    } else if (producer[id] != no_op) {
      bytes = std::llround(was * factor);
    }
    grows[id] = bytes > was;
  }
  for (Op& op : probed.ops) {
    if (!touches(op, [&](TensorId id) { return grows[id]; })) continue;
    op.workspace = std::llround(op.workspace * factor);
    op.cost *= factor;
  }
  return probed;
}

}  // namespace remate
