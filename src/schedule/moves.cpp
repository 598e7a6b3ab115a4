#include "schedule/moves.hpp"

#include <fmt/format.h>

#include <algorithm>

#include "graph/formats.hpp"
#include "graph/structure.hpp"
#include "graph/text.hpp"
#include "remate/errors.hpp"

namespace remate {
namespace {

class MoveSimulator {
 public:
  MoveSimulator(const Graph& graph, std::span<const OpId> steps, Simulation& result)
      : graph_(graph), steps_(steps), result_(result), tensors_(graph.tensors.size()) {
    const std::vector<OpId> producer = producers(graph);
    for (std::size_t id = 0; id < tensors_.size(); ++id) {
      tensors_[id].is_resident = producer[id] == no_op;
      if (tensors_[id].is_resident) tensors_[id].last_read = std::ssize(steps);
    }
    for (const Op& op : graph.ops) {  // the previous training step has changed these
      for (const TensorId id : op.overwrites) tensors_[id].has_changed = true;
    }
  }

  void run(const Offloading& offloading) {
    for (const TensorId id : offloading.away) start_away(id);
    auto move = offloading.moves.begin();
    for (; step_ <= std::ssize(steps_); ++step_) {
      for (; move != offloading.moves.end() && move->step == step_; ++move) make(*move);
      if (step_ < std::ssize(steps_)) run_op(graph_.ops[steps_[step_]]);
    }
    if (move != offloading.moves.end()) {
      throw InvalidPlan(fmt::format("a move at step {} is out of order or range", move->step));
    }
    for (TensorId id = 0; id < std::ssize(tensors_); ++id) finish(id);
    result_.cost = std::max(clock_, loads_end_);
  }

 private:
  enum class Where : std::uint8_t { present, storing, away };

  struct Tracked {
    Where where = Where::present;
    bool is_resident = false;
    bool starts_away = false;
    bool has_changed = false;  // since its latest store
    Step last_read = -1;       // of its present copy
    Step away_since = 0;
    double ready_at = 0;  // when its latest transfer ends
  };

  Tracked& movable(TensorId id) {
    if (id < 0 || id >= std::ssize(tensors_)) {
      throw InvalidPlan(fmt::format("the plan moves tensor {}, which is out of range", id));
    }
    if (!graph_.bandwidth || !graph_.tensors[id].movable) fail(id, "is moved, but is not movable");
    return tensors_[id];
  }

  [[noreturn]] void fail(TensorId id, std::string_view fault) const {
    throw InvalidPlan(fmt::format("at step {}, tensor {} {}", std::min(step_, std::ssize(steps_)),
                                  quote(graph_.tensors[id].name), fault));
  }

  void start_away(TensorId id) {
    Tracked& tensor = movable(id);
    if (!tensor.is_resident) fail(id, "starts away, but is not resident");
    tensor.where = Where::away;
    tensor.starts_away = true;
    tensor.has_changed = false;
  }

  void transfer(const Move& move, double rate, double& queue_end) {
    clock_ += graph_.bandwidth->latency;
    const double start = std::max(clock_, queue_end);
    queue_end = tensors_[move.tensor].ready_at = start + graph_.tensors[move.tensor].bytes / rate;
    result_.transfers.push_back({move.kind, move.tensor, start, queue_end});
  }

  void make(const Move& move) {
    Tracked& tensor = movable(move.tensor);
    const Where needed = move.kind == Move::Kind::store  ? Where::present
                         : move.kind == Move::Kind::free ? Where::storing
                                                         : Where::away;
    if (tensor.last_read < step_) fail(move.tensor, "is moved, but no copy of it is alive");
    if (tensor.where != needed) {
      fail(move.tensor, fmt::format("has a {} out of turn: the order is store, free, load",
                                    to_string(move.kind)));
    }
    const Bandwidth& bandwidth = *graph_.bandwidth;
    if (move.kind == Move::Kind::store) {
      if (tensor.has_changed && !tensor.is_resident) {
        clock_ += graph_.tensors[move.tensor].bytes * bandwidth.copy_cost;
      }
      stores_end_ = std::max(stores_end_, tensor.ready_at);
      transfer(move, tensor.has_changed ? bandwidth.store : bandwidth.release, stores_end_);
      if (tensor.has_changed) result_.stored_bytes += graph_.tensors[move.tensor].bytes;
      tensor.where = Where::storing;
      tensor.has_changed = false;
    } else if (move.kind == Move::Kind::free) {
      clock_ = std::max(clock_, tensor.ready_at);
      tensor.where = Where::away;
      tensor.away_since = step_;
    } else {
      transfer(move, bandwidth.load, loads_end_);
      result_.loaded_bytes += graph_.tensors[move.tensor].bytes;
      tensor.where = Where::present;
      result_.absences.push_back({move.tensor, tensor.away_since, step_});
    }
  }

  void run_op(const Op& op) {
    for (const auto* used : {&op.inputs, &op.overwrites}) {
      for (const TensorId id : *used) {
        if (tensors_[id].where != Where::present) fail(id, "is needed, but has not been loaded");
        clock_ = std::max(clock_, tensors_[id].ready_at);
      }
    }
    for (const TensorId id : op.overwrites) tensors_[id].has_changed = true;
    for (const TensorId id : op.outputs) {
      tensors_[id] = {.has_changed = true, .last_read = result_.copies[next_copy_++].last};
    }
    result_.starts.push_back(clock_);
    clock_ += op.cost;
  }

  void finish(TensorId id) {
    const Tracked& tensor = tensors_[id];
    if (tensor.where != (tensor.starts_away ? Where::away : Where::present)) {
      fail(id, "does not end the step where it began");
    }
    if (tensor.starts_away) result_.absences.push_back({id, tensor.away_since, std::ssize(steps_)});
  }

  const Graph& graph_;
  std::span<const OpId> steps_;
  Simulation& result_;
  std::vector<Tracked> tensors_;
  Step step_ = 0;
  std::size_t next_copy_ = 0;
  double clock_ = 0;
  double loads_end_ = 0;
  double stores_end_ = 0;
};

}  // namespace

void simulate_moves(const Graph& graph, std::span<const OpId> steps, const Offloading& offloading,
                    Simulation& simulation) {
  MoveSimulator(graph, steps, simulation).run(offloading);
  std::vector<Bytes> change(steps.size() + 1);
  for (const auto [tensor, first, end] : simulation.absences) {
    change[first] += graph.tensors[tensor].bytes;
    change[end] -= graph.tensors[tensor].bytes;
  }
  Bytes away = 0;
  for (std::size_t step = 0; step < steps.size(); ++step) {
    simulation.memory[step] -= away += change[step];
  }
  if (steps.empty()) return;
  const auto peak = std::ranges::max_element(simulation.memory);
  simulation.peak_bytes = *peak;
  simulation.peak_step = peak - simulation.memory.begin();
}

}  // namespace remate
