#include "tape/step_graph.hpp"

#include <fmt/format.h>

#include <algorithm>
#include <numeric>
#include <set>

#include "capture/builder.hpp"
#include "graph/structure.hpp"
#include "report/occupancy.hpp"
#include "schedule/simulate.hpp"
#include "tape/move_graph.hpp"

namespace remate::tape {
namespace {

constexpr std::size_t sharded_choices = 8;

std::vector<CellPtr> cells_of(const Stage& stage) {
  std::vector<CellPtr> cells;
  for (const Saved* saved : stage.saved) {
    const CellPtr& cell = saved->entry->cell;
    if (std::ranges::find(cells, cell) == cells.end()) cells.push_back(cell);
  }
  return cells;
}

// Gives each cell or call its position in a script, and its number in the script's program.
template <typename Item>
class Table {
 public:
  Table(std::vector<std::shared_ptr<Item>>& items, std::vector<std::int64_t>& numbers,
        std::int64_t origin)
      : items_(&items), numbers_(&numbers), origin_(origin) {}

  std::size_t operator()(const std::shared_ptr<Item>& item) {
    const auto [found, is_new] = positions_.try_emplace(item.get(), items_->size());
    if (is_new) {
      items_->push_back(item);
      numbers_->push_back(item->number - origin_);
    }
    return found->second;
  }

 private:
  std::vector<std::shared_ptr<Item>>* items_;
  std::vector<std::int64_t>* numbers_;
  std::int64_t origin_;
  std::unordered_map<const Item*, std::size_t> positions_;
};

}  // namespace

Forward::Forward(const Tape& tape, const Pass& first, Bytes gradient_bytes, bool offloads)
    : visits_(tape.visits), weight_bytes_(tape.experience->most_weight_bytes), offloads_(offloads) {
  const Bytes held = tape.storages.level() + gradient_bytes;
  levels_.push_back({0, tape.experience->graphless_peak + first.gradient_bytes - held});
  bool has_begun = false;
  for (const PassPtr& pass : tape.passes()) {
    has_begun |= pass.get() == &first;
    if (!has_begun) continue;
    for (const auto& [clock, bytes] : pass->levels) {
      levels_.push_back({clock, bytes + pass->gradient_bytes - held});
    }
    peak_bytes_ = std::max(peak_bytes_, pass->peak_bytes + pass->gradient_bytes);
  }
  peak_bytes_ -= held;
  std::ranges::stable_sort(levels_, {}, &Level::clock);
  for (const Experience::Leftover& each : tape.leftovers()) carried_bytes_ += each.bytes;
}

Bytes Forward::workspace(std::vector<CellPtr> kept) const {
  if (offloads_) std::erase_if(kept, [](const CellPtr& cell) { return is_movable(*cell); });
  std::ranges::sort(kept, std::greater{}, &Cell::retired_at);
  Bytes to_come = 0;
  for (const CellPtr& cell : kept) to_come += cell->bytes;
  Bytes peak = 0;
  for (const auto& [clock, bytes] : levels_) {
    for (; !kept.empty() && kept.back()->retired_at <= clock; kept.pop_back()) {
      to_come -= kept.back()->bytes;
    }
    peak = std::max(peak, bytes - to_come);
  }
  return peak + carried_bytes_ + (offloads_ ? weight_bytes_ : 0);
}

std::vector<Bytes> Forward::levels_by_visit(std::vector<CellPtr> kept) const {
  std::ranges::sort(kept, std::greater{}, &Cell::retired_at);
  std::vector<Bytes> peaks(visits_.size() + 1);
  Bytes kept_bytes = 0;
  for (const auto& [clock, bytes] : levels_) {
    for (; !kept.empty() && kept.back()->retired_at <= clock; kept.pop_back()) {
      kept_bytes += kept.back()->bytes;
    }
    Bytes& peak =
        peaks[std::ranges::upper_bound(visits_, clock, {}, &Visit::clock) - visits_.begin()];
    peak = std::max(peak, bytes + kept_bytes + carried_bytes_);
  }
  peaks.front() += weight_bytes_;  // a teacher may run with the model's own weights
  return peaks;
}

StepGraph::StepGraph(const Tape& tape, Backward backward, Frame frame, Bytes forward_workspace)
    : backward_(std::move(backward)),
      frame_(std::move(frame)),
      origin_(tape.origin()),
      forward_workspace_(forward_workspace),
      other_seconds_(tape.activity.kernel_seconds + frame_.tick * tape.activity.plain_ticks()),
      rounding_(tape.storages.rounding) {
  for (const EntryPtr& entry : tape.storages.made()) in_hand_.insert(entry->cell.get());
  std::unordered_set<const Saved*> freed;
  for (const Stage& stage : backward_.stages) {
    if (!backward_.keeps_graph) freed.insert(stage.saved.begin(), stage.saved.end());
    for (const CellPtr& cell : loose(cells_of(stage))) {
      if (read_.insert(cell.get()).second) saved_.push_back(cell);
    }
  }
  std::unordered_set<const Cell*> seen;
  for (const Saved* saved : tape.saved()) {
    const CellPtr& cell = saved->entry->cell;
    if (is_loose(*cell) && !freed.contains(saved) && seen.insert(cell.get()).second) {
      waiting_.push_back(cell);
    }
  }
  calls_ = calls_behind(saved_, [&](const Cell& cell) { return in_hand_.contains(&cell); });
  for (const PassPtr& pass : tape.passes()) {
    function_weights_.insert(pass->weights.begin(), pass->weights.end());
  }
  // Each call's op carries its own time and a repeat's overhead, so both come off forward's op to
  // leave the plain step's total unchanged.
  for (const CallPtr& call : calls_)
    other_seconds_ -= call->cost.seconds + frame_.tick * repeat_ticks;
}

std::vector<CellPtr> StepGraph::loose(std::vector<CellPtr> cells) const {
  std::erase_if(cells, [&](const CellPtr& cell) { return !is_loose(*cell); });
  return cells;
}

const Stage* StepGraph::stage_at(OpId op) const {
  const std::int64_t at = op - cut() - 1;
  return 0 <= at && at < std::ssize(backward_.stages) ? &backward_.stages[at] : nullptr;
}

const CallPtr* StepGraph::call_at(OpId op) const {
  return 0 < op && op < cut() ? &calls_[op - 1] : nullptr;
}

std::vector<StorageId> StepGraph::weights_of(OpId op) const {
  std::vector<StorageId> weights;
  std::vector<CellPtr> cells;
  if (const CallPtr* call = call_at(op)) cells = (*call)->inputs;
  if (const Stage* stage = stage_at(op)) {
    cells = cells_of(*stage);
    const auto found = function_weights_.find(stage->node);
    if (found != function_weights_.end()) weights = found->second;
  }
  for (const CellPtr& cell : cells) weights.push_back(cell->weight);
  return weights;
}

Bytes StepGraph::unread_bytes() const {
  Bytes bytes = 0;
  for (const CellPtr& cell : waiting_) {
    if (!read_.contains(cell.get())) bytes += block_bytes(cell->bytes, rounding_);
  }
  return bytes;
}

Graph StepGraph::build(const Variant& variant) const {
  return movables() ? with_movables(build_fixed(variant), *this) : build_fixed(variant);
}

Graph StepGraph::build_fixed(const Variant& variant) const {
  GraphBuilder builder(rounding_);
  std::vector<ValueId> batch;  // read by the calls, so that the graph shows what grows with it
  for (const auto& [name, bytes] : frame_.residents) {
    if (bytes <= 0) continue;
    const ValueId id = builder.add_resident(name, {.bytes = bytes});
    if (batch.empty() && is_made_of_batch(name)) batch.push_back(id);
  }
  const std::span carried(waiting_.data(), variant.carries ? waiting_.size() : 0);
  if (variant.carries && unread_bytes() > 0) {
    builder.add_resident("tensors for a later backward", {.bytes = unread_bytes()});
  }
  int count = 0;
  const auto add = [&](NodeRecord record) {
    record.name = fmt::format("{}{}{}_{}", record.layer, record.layer.empty() ? "" : "/",
                              record.kind, count++);
    return builder.add_node(std::move(record));
  };
  std::unordered_map<const Cell*, ValueId> cell_ids;
  const auto ids_of = [&](const std::vector<CellPtr>& cells) {
    std::vector<ValueId> ids;
    for (const CellPtr& cell : loose(cells)) ids.push_back(cell_ids.at(cell.get()));
    return ids;
  };
  std::unordered_set<const Cell*> reread;
  for (const CallPtr& call : calls_) {
    for (const CellPtr& cell : call->inputs) reread.insert(cell.get());
  }
  std::vector<ValueId> gradient_ids(backward_.gradient_bytes.size());
  const auto add_stage = [&](const Stage& stage, Phase phase, Effect effect) {
    NodeRecord record{.kind = stage.name,
                      .layer = stage.layer,
                      .phase = phase,
                      .inputs = ids_of(cells_of(stage)),
                      .effect = effect,
                      .seconds = stage.seconds,
                      .workspace = stage.workspace + (variant.has_guesses ? stage.guess : 0)};
    for (const Saved* saved : stage.saved) {  // count the copies that Replay::lend may make
      const Entry& entry = *saved->entry;
      if (stage.may_write && !entry.is_weight && reread.contains(entry.cell.get())) {
        record.workspace += entry.cell->bytes;
      }
    }
    if (stage.reuses_saved && !stage.saved.empty()) {
      record.reusable = ids_of({stage.saved.front()->entry->cell});
    }
    for (const std::size_t at : stage.gradients) record.inputs.push_back(gradient_ids.at(at));
    for (const std::size_t at : stage.made) {
      record.outputs.push_back({.bytes = backward_.gradient_bytes.at(at)});
    }
    const std::vector<ValueId> ids = add(std::move(record));
    for (std::size_t at = 0; at < ids.size(); ++at) gradient_ids[stage.made[at]] = ids[at];
  };

  add_stage({.name = "forward as written",
             .seconds = std::max(0.0, other_seconds_),
             .workspace = std::max(forward_workspace_, variant.start_workspace)},
            Phase::forward, Effect::outside);
  for (const CallPtr& call : calls_) {
    NodeRecord record{.kind = call->operation->kind,
                      .layer = call->layer->name,
                      .phase = Phase::forward,
                      .inputs = ids_of(call->inputs),
                      .seconds = call->cost.seconds + frame_.tick * repeat_ticks,
                      .workspace = call->cost.workspace + call->made_bytes};
    const std::vector<CellPtr> outputs = loose(call->made());
    if (!std::ranges::all_of(outputs, &Cell::is_fixed)) {
      record.inputs.insert(record.inputs.end(), batch.begin(), batch.end());
    }
    for (const CellPtr& cell : outputs) {
      record.outputs.push_back({.bytes = cell->bytes});
      record.workspace -= cell->bytes;
    }
    for (const Call::Write& write : call->writes) {
      if (!outputs.empty() && write.result.lock() == outputs.front()) {
        record.reusable = ids_of({call->inputs[write.input]});
      }
    }
    const std::vector<ValueId> ids = add(std::move(record));
    for (std::size_t at = 0; at < ids.size(); ++at) cell_ids[outputs[at].get()] = ids[at];
  }
  add_stage(
      {.name = "end of forward", .made = backward_.tangents, .workspace = variant.cut_workspace},
      Phase::forward, Effect::outside);
  for (const Stage& stage : backward_.stages) add_stage(stage, Phase::backward, Effect::ordered);
  add_stage({.name = "optimizer step",
             .seconds = frame_.step_seconds,
             .workspace = frame_.step_workspace},
            Phase::update, Effect::outside);
  std::vector<ValueId> lasting;
  for (const std::size_t at : backward_.lasting) lasting.push_back(gradient_ids.at(at));
  for (const CellPtr& cell : carried) {
    if (read_.contains(cell.get())) lasting.push_back(cell_ids.at(cell.get()));
  }
  return builder.build(frame_.name, {}, lasting).graph;
}

Bytes StepGraph::unsplit_peak() const {
  if (frame_.unsplit_bytes <= 0) return 0;
  const Graph graph = build_fixed({});
  return simulate(graph, plain_steps(graph)).memory[cut()] + frame_.unsplit_bytes;
}

std::vector<std::vector<OpId>> StepGraph::orders_by_segment() const {
  std::unordered_map<const Call*, OpId> op_of;
  std::vector<int> segments;
  for (OpId op = 1; op < cut(); ++op) {
    const Call& call = *calls_[op - 1];
    op_of[&call] = op;
    if (segments.empty() || segments.back() != call.segment) segments.push_back(call.segment);
  }
  const std::size_t stride = std::max<std::size_t>(1, segments.size() / sharded_choices);
  std::vector<std::vector<OpId>> orders;
  for (std::size_t first = 0; first < segments.size() + stride; first += stride) {
    std::unordered_set<const Call*> done;
    for (const CallPtr& call : calls_) {
      if (first < segments.size() && call->segment >= segments[first]) done.insert(call.get());
    }
    const auto is_given = [&](const Cell& cell) {
      return in_hand_.contains(&cell) || done.contains(cell.producer.get());
    };
    std::vector<OpId>& order = orders.emplace_back(cut() + 1);
    std::iota(order.begin(), order.end(), 0);
    OpId op = cut() + 1;
    for (const Stage& stage : backward_.stages) {
      for (const CallPtr& call : calls_behind(cells_of(stage), is_given)) {
        done.insert(call.get());
        order.push_back(op_of.at(call.get()));
      }
      order.push_back(op++);
    }
    order.push_back(op);
  }
  return orders;
}

std::vector<OpId> StepGraph::postponed(const std::vector<OpId>& steps) const {
  const auto after_cut = std::ranges::find(steps, cut()) + 1;
  std::vector<OpId> order(steps.begin(), after_cut), waiting;
  for (const OpId op : std::span(after_cut, steps.end())) {
    const Stage* stage = stage_at(op);
    if (call_at(op) != nullptr) {
      waiting.push_back(op);
      continue;
    }
    if (stage == nullptr || !stage->saved.empty()) {
      order.insert(order.end(), waiting.begin(), waiting.end());
      waiting.clear();
    }
    order.push_back(op);
  }
  return order;
}

// Walks the steps backwards, so as to meet each cell's last use first.
Script StepGraph::script(const std::vector<OpId>& steps, bool carries) const {
  auto program = std::make_shared<Program>();
  Script script{.program = program};
  Table<Cell> cell_at(script.cells, program->cells, origin_.cell);
  Table<Call> position_of(script.calls, program->calls, origin_.call);
  std::set<std::size_t> needed;
  std::unordered_set<const Cell*> read_again;
  for (const CellPtr& cell : std::span(waiting_.data(), carries ? waiting_.size() : 0)) {
    program->carried.push_back(cell_at(cell));
    if (read_.contains(cell.get())) needed.insert(cell_at(cell));
  }
  const auto last_uses = [&](const std::vector<CellPtr>& cells) {
    std::vector<std::size_t> frees;
    for (const CellPtr& cell : loose(cells)) {
      if (needed.insert(cell_at(cell)).second) frees.push_back(cell_at(cell));
    }
    return frees;
  };
  const auto after_cut = std::ranges::find(steps, cut()) + 1;
  std::vector<Program::Action>* actions = &program->actions;
  program->stages.resize(backward_.stages.size());
  for (auto step = steps.rbegin(); step != steps.rend(); ++step) {
    const std::int64_t from_cut = step.base() - after_cut;
    if (const Stage* stage = stage_at(*step)) {
      const std::size_t at = stage - backward_.stages.data();
      Program::Stage& own = program->stages[at];
      own.node = stage->node - origin_.node;
      own.step = from_cut;
      own.end = actions->size();
      if (auto frees = last_uses(cells_of(*stage)); !frees.empty()) actions->push_back({{}, frees});
      own.start = actions->size();
      for (const Saved* saved : stage->saved) {
        program->stage_of_saved[saved->number - origin_.saved] = at;
        const CellPtr& cell = saved->entry->cell;
        if (stage->may_write && !saved->entry->is_weight && read_again.contains(cell.get())) {
          own.lent.push_back(saved->number - origin_.saved);
        }
      }
    } else if (const CallPtr* call = call_at(*step)) {
      const std::vector<CellPtr> made = (*call)->made();
      std::vector<std::size_t> frees = last_uses(made);
      for (const CellPtr& cell : loose(made)) needed.erase(cell_at(cell));
      for (const CellPtr& cell : made) read_again.erase(cell.get());
      std::ranges::copy(last_uses((*call)->inputs), std::back_inserter(frees));
      for (const CellPtr& cell : (*call)->inputs) read_again.insert(cell.get());
      actions->push_back({position_of(*call), frees, from_cut});
    } else if (*step == cut()) {
      program->kept.assign(needed.begin(), needed.end());
      actions = &program->forward;
    }
  }
  std::ranges::reverse(program->forward);
  std::ranges::reverse(program->actions);
  // Under retain_graph autograd keeps what it saved, so only the next stage shows that one is over.
  std::size_t done = 0;
  for (std::size_t at = 0; at < program->stages.size(); ++at) {
    Program::Stage& stage = program->stages[at];
    stage.start = program->actions.size() - stage.start;
    stage.end = program->actions.size() - stage.end;
    stage.needs_hook = done < stage.start && !backward_.stages[at].unpacks_first;
    done = backward_.keeps_graph ? stage.start : stage.end;
  }
  return script;
}

Graph enlarged(Graph graph, Bytes state_bytes, const std::map<std::size_t, Bytes>& workspaces) {
  const remate::Tensor state{"optimizer state", state_bytes};
  const auto found = std::ranges::find(graph.tensors, state.name, &remate::Tensor::name);
  if (found != graph.tensors.end()) {
    found->bytes += state_bytes;
  } else if (state_bytes > 0) {
    graph.tensors.push_back(state);
  }
  const std::size_t update =
      std::ranges::find(graph.ops, Phase::update, &Op::phase) - graph.ops.begin();
  for (const auto& [from_end, bytes] : workspaces) {
    const std::size_t count = from_end == 0 ? graph.ops.size() - update : 1;
    for (std::size_t at = 0; at < count; ++at)
      graph.ops.at(update - from_end + at).workspace += bytes;
  }
  return graph;
}

}  // namespace remate::tape
