#include "schedule/lower.hpp"

#include <algorithm>
#include <map>
#include <numeric>
#include <utility>

#include "schedule/simulate.hpp"

namespace remate {
namespace {

using Kind = Instruction::Kind;

class Lowering {
 public:
  Lowering(const Capture& capture, std::span<const OpId> steps)
      : capture_(capture),
        steps_(steps),
        slot_of_(capture.graph.tensors.size()),
        dying_(steps.size() + 1),
        runs_left_(capture.graph.ops.size()),
        has_run_(capture.graph.ops.size()) {
    const Simulation simulation = simulate(capture.graph, steps);
    std::vector<Bytes>& held = program_.held_bytes;
    held.resize(steps.size() + 2);
    held.front() = simulation.resident_bytes;
    for (const Copy& copy : simulation.copies) {
      dying_[copy.last].push_back(copy.tensor);
      held[copy.first + 1] += capture.graph.tensors[copy.tensor].bytes;
      held[copy.last + 1] -= capture.graph.tensors[copy.tensor].bytes;
    }
    held.resize(steps.size());
    std::partial_sum(held.begin(), held.end(), held.begin());
    for (const OpId op : steps) ++runs_left_[op];
    for (const auto& [value, tensor] : capture.residents) slot_of_[tensor] = next_slot_++;
  }

  Program run() {
    for (; step_ < std::ssize(steps_); ++step_) lower_step(step_);
    bind(capture_.result_reads);
    program_.results = slots_for(capture_.results);
    return std::move(program_);
  }

 private:
  std::vector<Slot> emit(Kind kind, NodeId node, std::vector<Slot> inputs,
                         std::size_t outputs = 0) {
    Instruction instruction{.kind = kind, .node = node, .inputs = std::move(inputs), .step = step_};
    while (instruction.outputs.size() < outputs) instruction.outputs.push_back(next_slot_++);
    return program_.instructions.emplace_back(std::move(instruction)).outputs;
  }

  void bind(const Versions& reads) {
    bound_.clear();
    for (const auto& [storage, tensor] : reads) bound_[storage] = slot_of_[tensor];
  }

  // Views are rebuilt for each reader, so that none keeps its storage alive.
  std::vector<Slot> slots_for(const std::vector<ValueId>& values) {
    std::vector<Slot> slots;
    for (const ValueId value : values) {
      if (!bound_.contains(value)) {
        const NodeId id = capture_.values[value].node;
        const Node& view = capture_.nodes[id];
        ValueId output = view.first_output;
        for (const Slot slot :
             emit(Kind::run, id, slots_for(view.record.inputs), view.record.outputs.size())) {
          bound_[output++] = slot;
          to_free_.push_back(slot);
        }
      }
      slots.push_back(bound_.at(value));
    }
    return slots;
  }

  // An in-place op writes into its input's slot if that input dies here, and otherwise into a copy.
  void prepare_writes(const Capture::Source& source, std::vector<TensorId>& dying) {
    for (const auto& [storage, tensor] : source.writes) {
      if (std::erase(dying, source.reads.at(storage)) == 0) {
        bound_[storage] = emit(Kind::copy, source.node, {bound_[storage]}, 1).front();
      }
      slot_of_[tensor] = bound_[storage];
    }
  }

  // Arranges for a repeat to draw what the first run drew. Returns the state to resume with.
  std::vector<Slot> rewind_random(OpId op, NodeId node) {
    if (!has_run_[op]) {
      if (runs_left_[op] > 0) first_state_[op] = emit(Kind::save_random, node, {}, 1).front();
      return {};
    }
    std::vector<Slot> present = emit(Kind::save_random, node, {}, 1);
    emit(Kind::restore_random, node, {first_state_.at(op)});
    to_free_.push_back(present.front());
    if (runs_left_[op] == 0) to_free_.push_back(first_state_.at(op));
    return present;
  }

  std::optional<Slot> find_spent(Step step, const NodeRecord& record) const {
    const OpId op = steps_[step];
    const std::vector<Reuse>& reuses = capture_.graph.ops[op].reuses;
    if (!record.writes.empty() || reuses.empty()) return std::nullopt;
    if (std::ranges::count(dying_[step], reuses.front().input) == 0) return std::nullopt;
    for (const ValueId value : record.reusable) {
      const ValueId storage = capture_.values[value].storage;
      if (capture_.sources[op].reads.at(storage) == reuses.front().input) return bound_.at(value);
    }
    return std::nullopt;
  }

  void lower_step(Step step) {
    const OpId op = steps_[step];
    const Capture::Source& source = capture_.sources[op];
    const NodeRecord& record = capture_.nodes[source.node].record;
    --runs_left_[op];

    bind(source.reads);
    prepare_writes(source, dying_[step]);
    std::vector<Slot> inputs = slots_for(record.inputs);
    std::vector<Slot> resume;
    if (record.effect == Effect::random) resume = rewind_random(op, source.node);

    const Kind kind = record.effect == Effect::outside ? Kind::cut : Kind::run;
    const std::vector<Slot> outputs =
        emit(kind, source.node, std::move(inputs), record.outputs.size());
    program_.instructions.back().repeat = has_run_[op];
    program_.instructions.back().spent = find_spent(step, record);
    has_run_[op] = true;
    for (std::size_t at = 0; at < outputs.size(); ++at) {
      slot_of_[capture_.graph.ops[op].outputs[at]] = outputs[at];
    }

    if (!resume.empty()) emit(Kind::restore_random, source.node, resume);
    for (const TensorId tensor : dying_[step]) to_free_.push_back(slot_of_[tensor]);
    if (!to_free_.empty()) emit(Kind::free, no_node, std::exchange(to_free_, {}));
  }

  const Capture& capture_;
  std::span<const OpId> steps_;
  Program program_;
  Step step_ = 0;
  Slot next_slot_ = 0;
  std::vector<Slot> slot_of_;                 // of each tensor's latest copy
  std::vector<std::vector<TensorId>> dying_;  // for each step
  std::vector<int> runs_left_;
  std::vector<bool> has_run_;
  std::map<OpId, Slot> first_state_;
  std::map<ValueId, Slot> bound_;  // the values that the current step can read
  std::vector<Slot> to_free_;
};

}  // namespace

Program lower(const Capture& capture, std::span<const OpId> steps) {
  return Lowering(capture, steps).run();
}

}  // namespace remate
