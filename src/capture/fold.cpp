#include "capture/fold.hpp"

#include <fmt/format.h>

#include <algorithm>
#include <set>

#include "capture/costs.hpp"
#include "graph/structure.hpp"

namespace remate {
namespace {

// The storages and earlier nodes that a node or value depends on, looking through any views.
struct Needs {
  std::set<ValueId> storages;
  std::set<NodeId> after;  // none of these nodes is a view

  void merge(const Needs& other) {
    storages.insert(other.storages.begin(), other.storages.end());
    after.insert(other.after.begin(), other.after.end());
  }
};

class Folder {
 public:
  explicit Folder(Capture& capture)
      : capture_(capture),
        graph_(capture.graph),
        current_(capture.residents),
        op_of_(capture.nodes.size(), no_op) {}

  void run(const std::vector<ValueId>& kept) {
    for (const Node& node : capture_.nodes) needs_.push_back(needs_of_node(node.record));
    Needs at_end = needs_of_values(capture_.results);
    at_end.merge(needs_of_values(kept));

    const std::vector<bool> live = find_live(at_end);
    for (NodeId id = 0; id < std::ssize(capture_.nodes); ++id) {
      if (live[id]) add_op(id);
    }
    for (const ValueId storage : at_end.storages) {
      capture_.result_reads[storage] = current_.at(storage);
      if (!is_resident(storage)) outputs_.insert(current_.at(storage));
    }
    pin_held_tensors(kept);
    graph_.outputs.assign(outputs_.begin(), outputs_.end());
    choose_reuses();
    scale_estimates();
  }

 private:
  ValueId storage_of(ValueId value) const { return capture_.values[value].storage; }
  bool is_resident(ValueId storage) const { return capture_.values[storage].node == no_node; }
  const NodeRecord& record_of(OpId op) const {
    return capture_.nodes[capture_.sources[op].node].record;
  }

  Needs needs_of_values(const std::vector<ValueId>& values) const {
    Needs needs;
    for (const ValueId value : values) {
      if (storage_of(value) == value) {
        needs.storages.insert(value);
      } else {
        needs.merge(needs_[capture_.values[value].node]);
      }
    }
    return needs;
  }

  Needs needs_of_node(const NodeRecord& record) const {
    Needs needs = needs_of_values(record.inputs);
    for (const NodeId earlier : record.after) {
      if (!capture_.nodes[earlier].is_view) {
        needs.after.insert(earlier);
        continue;
      }
      // To come after a view is to come after all that the view waits for.
      needs.after.insert(needs_[earlier].after.begin(), needs_[earlier].after.end());
      for (const ValueId storage : needs_[earlier].storages) {
        if (!is_resident(storage)) needs.after.insert(capture_.values[storage].node);
      }
    }
    return needs;
  }

  std::vector<bool> find_live(Needs needed) const {
    std::vector<bool> live(capture_.nodes.size());
    for (auto id = static_cast<NodeId>(live.size()) - 1; id >= 0; --id) {
      const Node& node = capture_.nodes[id];
      if (node.is_view) continue;
      bool wanted = node.record.effect != Effect::none || needed.after.contains(id);
      for (ValueId offset = 0; offset < std::ssize(node.record.outputs); ++offset) {
        wanted = wanted || needed.storages.contains(node.first_output + offset);
      }
      for (const ValueId value : node.record.writes) {
        const ValueId storage = storage_of(value);
        wanted = wanted || is_resident(storage) || needed.storages.contains(storage);
      }
      live[id] = wanted;
      if (wanted) needed.merge(needs_[id]);
    }
    return live;
  }

  TensorId add_tensor(Op& op, ValueId storage) {
    const auto tensor = static_cast<TensorId>(graph_.tensors.size());
    graph_.tensors.push_back(
        {fmt::format("{}:{}", op.name, op.outputs.size()), capture_.values[storage].record.bytes});
    op.outputs.push_back(tensor);
    current_[storage] = tensor;
    return tensor;
  }

  void add_op(NodeId id) {
    const Node& node = capture_.nodes[id];
    const NodeRecord& record = node.record;
    op_of_[id] = static_cast<OpId>(graph_.ops.size());
    Op op{.name = record.name,
          .kind = record.kind,
          .layer = record.layer,
          .phase = record.phase,
          .workspace = record.workspace,
          .recomputable = record.effect != Effect::ordered && record.effect != Effect::outside,
          .barrier = record.effect == Effect::outside};
    Capture::Source source{.node = id};

    for (const ValueId storage : needs_[id].storages) {
      source.reads[storage] = op.inputs.emplace_back(current_.at(storage));
    }
    for (ValueId offset = 0; offset < std::ssize(record.outputs); ++offset) {
      add_tensor(op, node.first_output + offset);
    }
    std::set<ValueId> written;
    for (const ValueId value : record.writes) written.insert(storage_of(value));
    for (const ValueId storage : written) {
      if (is_resident(storage)) {
        op.overwrites.push_back(current_.at(storage));
      } else {
        source.writes[storage] = add_tensor(op, storage);
        op.reuses.push_back({.output = source.writes[storage], .input = source.reads[storage]});
      }
    }

    std::set<NodeId> after = needs_[id].after;
    if (record.effect == Effect::random || record.effect == Effect::ordered) {
      if (last_ordered_ != no_node) after.insert(last_ordered_);
      last_ordered_ = id;
    }
    for (const NodeId earlier : after) op.after.push_back(op_of_[earlier]);
    graph_.ops.push_back(std::move(op));
    capture_.sources.push_back(std::move(source));
  }

  // Makes graph outputs of the tensors that outside code holds, and runs their producers only once.
  // Freeing such a tensor would gain nothing, and a repeat would make a second copy.
  void pin_held_tensors(const std::vector<ValueId>& kept) {
    std::vector<TensorId> held;
    held.reserve(kept.size());
    for (const ValueId value : kept) held.push_back(current_.at(storage_of(value)));
    for (const Op& op : graph_.ops) {
      if (op.barrier) held.insert(held.end(), op.inputs.begin(), op.inputs.end());
    }
    const std::vector<OpId> producer = producers(graph_);
    for (const TensorId tensor : held) {
      if (producer[tensor] == no_op) continue;
      graph_.ops[producer[tensor]].recomputable = false;
      outputs_.insert(tensor);
    }
  }

  // An output can reuse only one input's bytes, so it takes the input whose last read comes first.
  void choose_reuses() {
    const std::vector<std::vector<OpId>> read_by = readers(graph_);
    for (OpId id = 0; id < std::ssize(graph_.ops); ++id) {
      const NodeRecord& record = record_of(id);
      if (record.outputs.empty() || !record.writes.empty()) continue;
      std::vector<TensorId> choices;
      for (const ValueId value : record.reusable) {
        const ValueId storage = storage_of(value);
        // A kernel that gets one storage twice sees it as shared, and will not overwrite it.
        const auto uses =
            std::count_if(record.inputs.begin(), record.inputs.end(),
                          [&](ValueId input) { return storage_of(input) == storage; });
        if (uses == 1 && !is_resident(storage)) {
          choices.push_back(capture_.sources[id].reads.at(storage));
        }
      }
      if (choices.empty()) continue;
      const TensorId input =
          *std::min_element(choices.begin(), choices.end(), [&](TensorId left, TensorId right) {
            return read_by[left].back() < read_by[right].back();
          });
      graph_.ops[id].reuses.push_back({.output = graph_.ops[id].outputs.front(), .input = input});
    }
  }

  // Sets each op's cost. Estimates assume a typical accelerator, so they are scaled by the median
  // ratio of measured to estimated time.
  void scale_estimates() {
    std::vector<double> ratios;
    for (OpId id = 0; id < std::ssize(graph_.ops); ++id) {
      const NodeRecord& record = record_of(id);
      std::vector<ValueRecord> inputs;
      inputs.reserve(record.inputs.size());
      for (const ValueId input : record.inputs) inputs.push_back(capture_.values[input].record);
      graph_.ops[id].cost = estimate_seconds(record.kind, inputs, record.outputs);
      if (record.seconds && !record.is_block) {
        ratios.push_back(*record.seconds / graph_.ops[id].cost);
      }
    }
    std::sort(ratios.begin(), ratios.end());
    const double scale = ratios.empty() ? 1 : ratios[ratios.size() / 2];
    for (OpId id = 0; id < std::ssize(graph_.ops); ++id) {
      graph_.ops[id].cost = record_of(id).seconds.value_or(scale * graph_.ops[id].cost);
    }
  }

  Capture& capture_;
  Graph& graph_;
  Versions current_;
  std::vector<OpId> op_of_;
  std::vector<Needs> needs_;  // for each node
  std::set<TensorId> outputs_;
  NodeId last_ordered_ = no_node;
};

}  // namespace

void fold(Capture& capture, const std::vector<ValueId>& kept) {
  Folder(capture).run(kept);
}

}  // namespace remate
