#include "tape/move_graph.hpp"

#include <fmt/format.h>

#include <algorithm>
#include <numeric>

#include "offload/placement.hpp"

namespace remate::tape {
namespace {

// Maps a graph's tensors to cells and weights. The movable residents are the graph's last tensors.
class Tensors {
 public:
  Tensors(const Graph& graph, const StepGraph& source)
      : first_resident(std::ssize(graph.tensors) - std::ssize(source.movables()->residents)) {
    TensorId id = first_resident;
    for (const Movables::Resident& each : source.movables()->residents)
      weights_[each.weight] = id++;
    weights_.erase(nullptr);
    for (OpId op = 1; op < source.cut(); ++op) {
      const std::vector<CellPtr> made = source.loose(source.calls()[op - 1]->made());
      for (std::size_t at = 0; at < made.size(); ++at)
        cells[graph.ops[op].outputs.at(at)] = made[at];
    }
  }

  void add_input(Op& op, StorageId weight) const {
    const auto found = weights_.find(weight);
    if (found != weights_.end() && std::ranges::count(op.inputs, found->second) == 0) {
      op.inputs.push_back(found->second);
    }
  }

  TensorId first_resident;
  std::map<TensorId, CellPtr> cells;

 private:
  std::unordered_map<StorageId, TensorId> weights_;
};

// A schedule to place moves on. `rules.boundaries` has the step of each MoveScript position.
struct Timeline {
  std::shared_ptr<const Graph> graph;
  std::vector<OpId> steps;
  MoveRules rules;
  std::int64_t cut = 0;  // the MoveScript position of forward's end
};

Timeline as_planned(const Schedule& schedule, OpId cut) {
  Timeline line{schedule.graph, schedule.plan.steps};
  line.rules.boundaries.resize(line.steps.size());
  std::iota(line.rules.boundaries.begin(), line.rules.boundaries.end(), 0);
  line.cut = std::ranges::find(line.steps, cut) - line.steps.begin();
  return line;
}

// Builds the graph with forward unrolled into its calls. Each call is followed by an op whose
// workspace stands for whatever else was in memory at the time.
class Unroller {
 public:
  Unroller(const Schedule& schedule, const StepGraph& source, const Forward& forward)
      : schedule_(schedule),
        source_(source),
        forward_(forward),
        planned_(*schedule.graph),
        tensors_(planned_, source),
        new_ids_(planned_.ops.size(), -1) {
    graph_.ops.clear();
    for (const std::size_t at : schedule.script.program->kept) {
      kept_.push_back(schedule.script.cells[at]);
    }
  }

  // Returns nothing if some call is from an earlier step.
  std::optional<Timeline> run() {
    add_forward();
    if (std::count(new_ids_.begin(), new_ids_.begin() + source_.cut(), -1) > 0) return std::nullopt;
    add_rest();
    fill_workspaces();
    line_.graph = std::make_shared<const Graph>(std::move(graph_));
    return std::move(line_);
  }

 private:
  void add_step(OpId op, bool is_boundary) {
    if (is_boundary) line_.rules.boundaries.push_back(std::ssize(line_.steps));
    line_.steps.push_back(op);
  }

  OpId copy_op(OpId old) {
    Op& op = graph_.ops.emplace_back(planned_.ops[old]);
    for (OpId& earlier : op.after) earlier = new_ids_[earlier];
    return new_ids_[old] = static_cast<OpId>(graph_.ops.size() - 1);
  }

  void add_forward() {
    std::unordered_map<std::int64_t, OpId> op_of;
    for (OpId op = 1; op < source_.cut(); ++op) op_of[source_.calls()[op - 1]->number] = op;
    add_step(copy_op(0), true);
    written_.push_back(0);
    double rest = planned_.ops.front().cost;
    for (const Visit& visit : forward_.visits()) {
      const auto found = visit.call ? op_of.find(*visit.call) : op_of.end();
      if (found != op_of.end()) add_step(copy_op(found->second), true);
      Op op{.name = fmt::format("forward as written_{}.{}", 0, written_.size()),
            .cost = found == op_of.end() ? visit.seconds : 0,
            .kind = "forward as written",
            .layer = visit.layer->name,
            .phase = Phase::forward,
            .recomputable = false,
            .barrier = true};
      for (const StorageId weight : visit.weights) tensors_.add_input(op, weight);
      rest -= op.cost;
      written_.push_back(static_cast<OpId>(graph_.ops.size()));
      graph_.ops.push_back(std::move(op));
      add_step(written_.back(), found == op_of.end());
    }
    graph_.ops.front().cost = 0;
    for (const OpId op : written_) {
      graph_.ops[op].cost += std::max(0.0, rest) / written_.size();
      graph_.ops[op].workspace = 0;
    }
  }

  void add_rest() {
    line_.cut = std::ssize(line_.rules.boundaries);
    for (OpId op = source_.cut(); op < std::ssize(planned_.ops); ++op) copy_op(op);
    graph_.ops[new_ids_[source_.cut()]].workspace = 0;
    const std::vector<OpId>& steps = schedule_.plan.steps;
    for (auto step = std::ranges::find(steps, source_.cut()); step != steps.end(); ++step) {
      add_step(new_ids_[*step], true);
    }
    // A cell is not stored until the user's code, which may write to it, has let go of it.
    const std::vector<Visit>& visits = forward_.visits();
    for (const auto& [tensor, cell] : tensors_.cells) {
      const auto visit = cell->retired_at == 0 ? visits.end()
                                               : std::ranges::lower_bound(visits, cell->retired_at,
                                                                          {}, &Visit::clock);
      line_.rules.earliest[tensor] = line_.rules.boundaries[1 + (visit - visits.begin())];
    }
  }

  // Gives forward's filler ops the memory that the graph does not explain. In forward, an op's id
  // is also its step.
  void fill_workspaces() {
    const Simulation bare = simulate(graph_, line_.steps);
    const std::vector<Bytes> levels = forward_.levels_by_visit(kept_);
    for (std::size_t at = 0; at < written_.size(); ++at) {
      const Bytes counted = bare.memory[written_[at]] - bare.resident_bytes;
      graph_.ops[written_[at]].workspace = std::max<Bytes>(0, levels[at] - counted);
    }
  }

  const Schedule& schedule_;
  const StepGraph& source_;
  const Forward& forward_;
  const Graph& planned_;
  Tensors tensors_;
  Graph graph_ = planned_;
  std::vector<OpId> new_ids_;
  std::vector<OpId> written_;
  std::vector<CellPtr> kept_;
  Timeline line_;
};

MoveScriptPtr script_of(const Timeline& line, const Offloading& offloading, const Tensors& tensors,
                        const StepGraph& source) {
  using Kind = MoveScript::Action::Kind;
  auto script =
      std::make_shared<MoveScript>(MoveScript{.movables = source.movables(), .cut = line.cut});
  for (const TensorId id : offloading.away) script->away.push_back(id - tensors.first_resident);
  const auto add = [&](std::int64_t position, Kind kind, TensorId id) {
    const bool is_cell = id < tensors.first_resident;
    script->actions.push_back({position, kind, is_cell,
                               is_cell ? tensors.cells.at(id)->number - source.origin().cell
                                       : id - tensors.first_resident});
  };
  std::unordered_set<TensorId> loading;
  auto move = offloading.moves.begin();
  std::int64_t position = -1;
  const std::vector<Step>& starts = line.rules.boundaries;
  for (Step step = 0; step <= std::ssize(line.steps); ++step) {
    if (position + 1 == std::ssize(starts) || starts[position + 1] == step) ++position;
    for (; move != offloading.moves.end() && move->step == step; ++move) {
      const bool is_load = move->kind == Move::Kind::load;
      add(position,
          is_load                           ? Kind::load
          : move->kind == Move::Kind::store ? Kind::store
                                            : Kind::free,
          move->tensor);
      if (is_load) loading.insert(move->tensor);
    }
    if (step == std::ssize(line.steps)) break;
    const Op& op = line.graph->ops[line.steps[step]];
    for (const TensorId id : op.inputs) {
      if (loading.erase(id) > 0) add(position, Kind::await, id);
    }
    if (op.phase == Phase::update && script->updates.size() < source.movables()->updates.size()) {
      script->updates.push_back(position);
    }
  }
  return script;
}

}  // namespace

Graph with_movables(Graph graph, const StepGraph& source) {
  const Movables& movables = *source.movables();
  graph.bandwidth = movables.bandwidth;
  for (const auto& [name, weight, bytes] : movables.residents) {
    const auto lump = std::ranges::find(
        graph.tensors, weight != nullptr ? "weights" : "optimizer state", &remate::Tensor::name);
    if (lump != graph.tensors.end()) lump->bytes = std::max<Bytes>(0, lump->bytes - bytes);
    graph.tensors.push_back({name, bytes, true});
  }
  const Tensors tensors(graph, source);
  for (const auto& [id, cell] : tensors.cells) graph.tensors[id].movable = is_movable(*cell);
  for (OpId id = 1; id < std::ssize(graph.ops); ++id) {
    for (const StorageId weight : source.weights_of(id)) tensors.add_input(graph.ops[id], weight);
  }
  Op whole = std::move(graph.ops.back());
  graph.ops.pop_back();
  for (const Movables::Update& update : movables.updates) {
    Op op = whole;
    op.name = fmt::format("{}.{}", whole.name, &update - movables.updates.data());
    op.cost = update.seconds;
    op.workspace += update.workspace;
    for (const std::size_t at : update.residents) op.inputs.push_back(tensors.first_resident + at);
    op.overwrites = op.inputs;
    graph.ops.push_back(std::move(op));
  }
  if (movables.updates.empty()) graph.ops.push_back(std::move(whole));
  return graph;
}

Schedule with_moves(Schedule schedule, const StepGraph& source, const Forward& forward,
                    bool is_cautious) {
  const Tensors tensors(*schedule.graph, source);
  const Bytes budget = schedule.plan.budget_bytes;
  auto program = std::make_shared<Program>(*schedule.script.program);
  const auto place = [&](const Timeline& line, MoveScriptPtr& script) {
    Plan plan = plan_with_moves(*line.graph, line.steps, is_cautious ? 0 : budget, line.rules);
    plan.budget_bytes = budget;
    script = script_of(line, plan.offloading, tensors, source);
    return plan;
  };
  Plan plan = place(as_planned(schedule, source.cut()), program->moves_after_rerun);
  if (const std::optional<Timeline> line = Unroller(schedule, source, forward).run()) {
    if (Plan unrolled = place(*line, program->moves); unrolled.peak_bytes <= budget) {
      unrolled.peak_bytes = std::max(unrolled.peak_bytes, plan.peak_bytes);
      plan = std::move(unrolled);
      schedule.graph = line->graph;
    } else {
      program->moves.reset();
    }
  }
  plan.overhead_bound = std::min(plan.overhead, schedule.plan.overhead_bound);
  schedule.plan = std::move(plan);
  schedule.keeps_all &= program->moves && program->moves->empty();
  const bool has_moves = !schedule.plan.offloading.empty() || !program->moves_after_rerun->empty();
  for (Program::Stage& stage : program->stages) stage.needs_hook |= has_moves;
  schedule.script.program = std::move(program);
  return schedule;
}

}  // namespace remate::tape
