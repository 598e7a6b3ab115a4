#include "schedule/simulate.hpp"

#include <fmt/format.h>

#include <algorithm>
#include <limits>

#include "graph/structure.hpp"
#include "graph/text.hpp"
#include "remate/errors.hpp"
#include "schedule/moves.hpp"

namespace remate {
namespace {

constexpr Step never = -1;

struct Runs {
  std::vector<Step> first;
  std::vector<Step> last;
};

Runs find_runs(const Graph& graph, std::span<const OpId> steps) {
  Runs runs{std::vector(graph.ops.size(), never), std::vector(graph.ops.size(), never)};
  for (Step step = 0; step < std::ssize(steps); ++step) {
    const OpId op = steps[step];
    if (op < 0 || op >= std::ssize(graph.ops)) {
      throw InvalidPlan(
          fmt::format("step {} runs op {}, which is out of range: the graph has {} ops", step, op,
                      graph.ops.size()));
    }
    if (runs.first[op] == never) runs.first[op] = step;
    runs.last[op] = step;
  }
  for (OpId op = 0; op < std::ssize(graph.ops); ++op) {
    if (runs.first[op] == never) {
      throw InvalidPlan(fmt::format("op {} never runs", quote(graph.ops[op].name)));
    }
    if (graph.ops[op].runs_once() && runs.last[op] != runs.first[op]) {
      throw InvalidPlan(fmt::format("step {} repeats op {}, which may run only once", runs.last[op],
                                    quote(graph.ops[op].name)));
    }
  }
  return runs;
}

// The op that runs latest among those seen so far.
struct Latest {
  OpId op = no_op;
  Step step = never;

  void see(OpId other, Step other_step) {
    if (other_step > step) *this = {other, other_step};
  }
};

// One pass in the graph's order: each op must start after the earlier ops that bind it.
void check_order(const Graph& graph, const Runs& runs) {
  Latest first_run;
  Latest barrier;
  std::vector<Latest> read(graph.tensors.size());
  std::vector<Latest> write(graph.tensors.size());
  for (OpId id = 0; id < std::ssize(graph.ops); ++id) {
    const Op& op = graph.ops[id];
    const Step start = runs.first[id];
    const auto must_follow = [&](const Latest& earlier, std::string_view reason) {
      if (earlier.step < start) return;
      throw InvalidPlan(fmt::format("step {} runs op {} before op {} at step {}, {}", start,
                                    quote(op.name), quote(graph.ops[earlier.op].name), earlier.step,
                                    reason));
    };
    for (const OpId earlier : op.after) {
      must_follow({earlier, runs.first[earlier]}, "which it must come after");
    }
    must_follow(barrier, "which is a barrier");
    if (op.barrier) must_follow(first_run, "which must first run before this barrier");
    for (const TensorId input : op.inputs) must_follow(write[input], "which writes what it reads");
    for (const TensorId tensor : op.overwrites) {
      must_follow(read[tensor], "which reads what it overwrites");
    }

    first_run.see(id, start);
    if (op.barrier) barrier.see(id, start);
    for (const TensorId input : op.inputs) read[input].see(id, runs.last[id]);
    for (const TensorId tensor : op.overwrites) write[tensor].see(id, start);
  }
}

std::vector<Copy> find_copies(const Graph& graph, std::span<const OpId> steps) {
  constexpr std::size_t none = std::numeric_limits<std::size_t>::max();
  const std::vector<OpId> producer = producers(graph);
  std::vector<std::size_t> latest(graph.tensors.size(), none);
  std::vector<Copy> copies;
  for (Step step = 0; step < std::ssize(steps); ++step) {
    const Op& op = graph.ops[steps[step]];
    for (const TensorId input : op.inputs) {
      if (producer[input] == no_op) continue;
      if (latest[input] == none) {
        throw InvalidPlan(fmt::format("step {} runs op {}, which reads tensor {} before it exists",
                                      step, quote(op.name), quote(graph.tensors[input].name)));
      }
      copies[latest[input]].last = step;
    }
    for (const TensorId output : op.outputs) {
      latest[output] = copies.size();
      copies.push_back({.tensor = output, .first = step, .last = step});
    }
  }
  for (const TensorId output : graph.outputs) {
    if (latest[output] != none) copies[latest[output]].last = std::ssize(steps);
  }
  return copies;
}

}  // namespace

Simulation simulate(const Graph& graph, std::span<const OpId> steps, const Offloading& offloading) {
  check_order(graph, find_runs(graph, steps));
  Simulation result{.resident_bytes = resident_bytes(graph), .copies = find_copies(graph, steps)};

  const Step count = std::ssize(steps);
  std::vector<Bytes> change(count + 1);
  result.memory.assign(count, 0);
  for (const Copy& copy : result.copies) {
    const Bytes bytes = graph.tensors[copy.tensor].bytes;
    change[copy.first] += bytes;
    if (copy.last == count) continue;
    change[copy.last + 1] -= bytes;
    for (const auto [output, input] : graph.ops[steps[copy.last]].reuses) {
      if (input != copy.tensor) continue;
      result.memory[copy.last] -= std::min(bytes, graph.tensors[output].bytes);
    }
  }

  Bytes held = result.resident_bytes;
  result.peak_bytes = held;
  for (Step step = 0; step < count; ++step) {
    const Op& op = graph.ops[steps[step]];
    held += change[step];
    result.memory[step] += held + op.workspace;
    result.cost += op.cost;
    if (result.memory[step] > result.peak_bytes) {
      result.peak_bytes = result.memory[step];
      result.peak_step = step;
    }
  }
  if (!offloading.empty()) simulate_moves(graph, steps, offloading, result);
  return result;
}

}  // namespace remate
