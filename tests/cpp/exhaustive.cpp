// Dijkstra's method over states: the ops that have run, and the tensors that are held.
#include "exhaustive.hpp"

#include <algorithm>
#include <cstdint>
#include <queue>
#include <set>
#include <tuple>

namespace remate {
namespace {

using Set = std::uint32_t;

Set set_of(const std::vector<std::int32_t>& items) {
  Set set = 0;
  for (const std::int32_t item : items) set |= Set{1} << item;
  return set;
}

struct Rules {
  Set needs = 0;       // ops that must have run
  Set stopped_by = 0;  // ops that must not have
};

Rules rules_of(const Graph& graph, OpId id, bool ordered_writes) {
  const Op& op = graph.ops[id];
  Rules rules{set_of(op.after), op.runs_once() ? set_of({id}) : 0};
  for (OpId other_id = 0; other_id < std::ssize(graph.ops); ++other_id) {
    const Op& other = graph.ops[other_id];
    const bool it_writes = (set_of(other.overwrites) & set_of(op.inputs)) != 0;
    const Set its_uses = set_of(other.inputs) | (ordered_writes ? set_of(other.overwrites) : 0);
    const bool we_write = (set_of(op.overwrites) & its_uses) != 0;
    if (other_id < id && (op.barrier || other.barrier || it_writes || we_write)) {
      rules.needs |= set_of({other_id});
    }
    if (other_id > id && it_writes) rules.stopped_by |= set_of({other_id});
  }
  return rules;
}

Bytes bytes_of(const Graph& graph, Set tensors) {
  Bytes bytes = 0;
  for (std::size_t id = 0; id < graph.tensors.size(); ++id) {
    if ((tensors >> id & 1) != 0) bytes += graph.tensors[id].bytes;
  }
  return bytes;
}

}  // namespace

std::optional<double> optimal_cost(const Graph& graph, Bytes budget, bool ordered_writes) {
  Set produced = 0;
  Set all_ops = 0;
  std::vector<Rules> rules;
  for (OpId id = 0; id < std::ssize(graph.ops); ++id) {
    produced |= set_of(graph.ops[id].outputs);
    all_ops |= set_of({id});
    rules.push_back(rules_of(graph, id, ordered_writes));
  }
  const Set wanted = set_of(graph.outputs) & produced;

  using State = std::tuple<double, Set, Set>;
  std::priority_queue<State, std::vector<State>, std::greater<>> queue;
  std::set<std::pair<Set, Set>> seen;
  for (queue.emplace(0, 0, 0); !queue.empty();) {
    const auto [cost, done, held] = queue.top();
    queue.pop();
    if (!seen.emplace(done, held).second) continue;
    if (done == all_ops && (held & wanted) == wanted) return cost;
    for (Set rest = held; rest != 0; rest &= rest - 1) {
      queue.emplace(cost, done, held & ~(rest & -rest));
    }
    for (OpId id = 0; id < std::ssize(graph.ops); ++id) {
      const Op& op = graph.ops[id];
      if ((rules[id].needs & ~done) != 0 || (rules[id].stopped_by & done) != 0) continue;
      if ((set_of(op.inputs) & produced & ~held) != 0) continue;
      const Set alive = held | set_of(op.outputs);
      const Bytes memory = bytes_of(graph, alive | ~produced) + op.workspace;
      if (memory <= budget) queue.emplace(cost + op.cost, done | set_of({id}), alive);
      for (const auto [output, input] : op.reuses) {
        const Set given_up = set_of({input}) & produced;
        if (memory - std::min(graph.tensors[output].bytes, bytes_of(graph, given_up)) <= budget) {
          queue.emplace(cost + op.cost, done | set_of({id}), alive & ~given_up);
        }
      }
    }
  }
  return std::nullopt;
}

}  // namespace remate
