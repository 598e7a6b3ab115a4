#include "milp/formulation.hpp"

#include <fmt/format.h>

#include <algorithm>

#include "remate/errors.hpp"

namespace remate {
namespace {

// HiGHS takes some hundreds of bytes for each term.
constexpr std::size_t most_terms = 5'000'000;

void check_size(std::size_t terms) {
  if (terms <= most_terms) return;
  throw InputError(
      fmt::format("the integer program for this graph would have over {} terms: use solver 'auto'",
                  most_terms));
}

}  // namespace

Formulation::Formulation(const Problem& problem, Bytes budget)
    : problem_(problem), stages_(problem), scale_(problem, budget - problem.resident_bytes) {
  check_size(problem.ops.size() * std::max(problem.ops.size(), problem.tensors.size()));
  add_columns();
  for (OpId stage = 0; stage < stages_.count(); ++stage) {
    for (TensorId tensor = 0; tensor < problem.tensor_count(); ++tensor) {
      if (problem.tensors[tensor].bytes > 0) add_lifetime(stage, tensor);
      check_size(program_.terms.size());
    }
    add_memory(stage, budget - problem.resident_bytes);
  }
}

void Formulation::add_columns() {
  for (OpId stage = 0; stage < stages_.count(); ++stage) {
    std::vector<Turn>& turns = turns_.emplace_back(stage + 1);
    for (OpId op = 0; op < stage; ++op) {
      if (!stages_.may_run(stage, op)) continue;
      turns[op].run = program_.add_binary(plain_cost_units * problem_.ops[op].cost);
    }
    turns[stage].run = program_.add_binary(0);
    program_.lower.back() = 1;
  }
  for (OpId stage = 0; stage <= stages_.count(); ++stage) {
    std::vector<int>& held = held_.emplace_back(problem_.tensors.size(), no_column);
    for (TensorId tensor = 0; tensor < problem_.tensor_count(); ++tensor) {
      if (!stages_.may_hold(stage, tensor)) continue;
      held[tensor] = program_.add_binary(0);
      if (stage == stages_.count()) program_.lower.back() = 1;  // a graph output
    }
  }
}

void Formulation::add_lifetime(OpId stage, TensorId id) {
  const Problem::Tensor& tensor = problem_.tensors[id];
  const bool may_be_made = stages_.may_run(stage, tensor.producer);
  if (!may_be_made && held_[stage][id] == no_column) return;

  // The ways for the tensor to leave the stage, the latest first.
  std::vector<Term> leaving{{held_[stage + 1][id]}};
  const auto add_freed = [&](OpId op, Bytes reused) {
    leaving.push_back({program_.add_continuous(1)});
    turns_[stage][op].freed.push_back({id, leaving.back().column, reused});
  };
  for (auto reader = tensor.readers.rbegin(); reader != tensor.readers.rend(); ++reader) {
    if (!stages_.may_run(stage, *reader)) continue;
    add_freed(*reader, std::ranges::find(problem_.ops[*reader].inputs, id, &Input::tensor)->reused);
    leaving.push_back({turns_[stage][*reader].run, -1});
    program_.add_row(0, leaving, unbounded);
    leaving.pop_back();
  }
  // Only a first run, or a run for the sake of another output, makes what nothing reads.
  if (may_be_made &&
      (tensor.producer == stage || problem_.ops[tensor.producer].outputs.size() > 1)) {
    add_freed(tensor.producer, 0);
  }
  leaving.push_back({held_[stage][id], -1});
  if (may_be_made) leaving.push_back({turns_[stage][tensor.producer].run, -1});
  program_.add_row(0, leaving, 0);
}

void Formulation::add_memory(OpId stage, Bytes room) {
  std::vector<Term> level;  // what is in use between turns
  level.reserve(problem_.tensors.size());
  for (TensorId tensor = 0; tensor < problem_.tensor_count(); ++tensor) {
    level.push_back({held_[stage][tensor], scale_(problem_.tensors[tensor].bytes)});
  }
  for (OpId id = 0; id <= stage; ++id) {
    Turn& turn = turns_[stage][id];
    if (turn.run == no_column) continue;
    const Problem::Op& op = problem_.ops[id];
    turn.memory = program_.add_continuous(scale_(std::max<Bytes>(room, 0)));
    turn.memory_row = program_.row_count();
    level.push_back({turn.run, scale_(op.output_bytes + op.workspace)});
    for (const Freed& freed : turn.freed) level.push_back({freed.column, -scale_(freed.reused)});
    level.push_back({turn.memory, -1});
    program_.add_row(0, level, 0);

    level = {{turn.memory, 1}, {turn.run, -scale_(op.workspace)}};
    for (const Freed& freed : turn.freed) {
      level.push_back({freed.column, -scale_(problem_.tensors[freed.tensor].bytes - freed.reused)});
    }
  }
}

std::vector<std::string> Formulation::column_names() const {
  std::vector<std::string> names(program_.column_count());
  for (std::size_t stage = 0; stage < held_.size(); ++stage) {
    for (TensorId tensor = 0; tensor < problem_.tensor_count(); ++tensor) {
      const int column = held_[stage][tensor];
      if (column != no_column) names[column] = fmt::format("held_{}_{}", stage, tensor);
    }
  }
  for (OpId stage = 0; stage < stages_.count(); ++stage) {
    for (OpId op = 0; op <= stage; ++op) {
      const Turn& turn = turns_[stage][op];
      if (turn.run == no_column) continue;
      names[turn.run] = fmt::format("run_{}_{}", stage, op);
      names[turn.memory] = fmt::format("memory_{}_{}", stage, op);
      for (const Freed& freed : turn.freed) {
        // Readers of LP files take a name that starts with "free" for the keyword.
        names[freed.column] = fmt::format("is_freed_{}_{}_{}", stage, freed.tensor, op);
      }
    }
  }
  return names;
}

std::vector<double> Formulation::columns_of(const Steps& staged) const {
  std::vector<double> columns = program_.lower;
  OpId current = 0;
  for (const OpId op : staged) {
    columns[turns_[current][op].run] = 1;
    if (op == current) ++current;
  }

  std::vector<bool> awaited;
  for (const int column : held_.back()) awaited.push_back(column != no_column);
  for (OpId stage = stages_.count() - 1; stage >= 0; --stage) {
    for (OpId op = stage; op >= 0; --op) {
      const Turn& turn = turns_[stage][op];
      if (turn.run == no_column || columns[turn.run] == 0) continue;
      for (const Freed& freed : turn.freed) {
        columns[freed.column] = awaited[freed.tensor] ? 0 : 1;
        awaited[freed.tensor] = true;
      }
      for (const TensorId output : problem_.ops[op].outputs) awaited[output] = false;
    }
    for (TensorId tensor = 0; tensor < problem_.tensor_count(); ++tensor) {
      if (awaited[tensor]) columns[held_[stage][tensor]] = 1;
    }
    for (const Turn& turn : turns_[stage]) {
      if (turn.run == no_column) continue;
      // The row's last term is the memory itself.
      const int end = program_.row_starts[turn.memory_row + 1] - 1;
      for (int at = program_.row_starts[turn.memory_row]; at < end; ++at) {
        columns[turn.memory] += program_.terms[at].factor * columns[program_.terms[at].column];
      }
    }
  }
  return columns;
}

Steps Formulation::schedule_of(std::span<const double> columns) const {
  Matrix repeats;
  for (const std::vector<Turn>& turns : turns_) {
    std::vector<bool>& row = repeats.emplace_back();
    for (const Turn& turn : turns) row.push_back(turn.run != no_column && columns[turn.run] > 0.5);
  }
  return stages_.schedule(repeats);
}

double Formulation::held(std::span<const double> columns, OpId stage, TensorId tensor) const {
  const int column = held_[stage][tensor];
  return column == no_column ? 0 : columns[column];
}

}  // namespace remate
