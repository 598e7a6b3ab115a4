#include "bound/cut.hpp"

#include <algorithm>
#include <cmath>
#include <map>
#include <numeric>
#include <optional>

#include "bound/flow.hpp"
#include "bound/pivots.hpp"

namespace remate {
namespace {

constexpr int max_prices = 24;
constexpr double close_enough = 1e-7;  // in shares of the plain cost

// Far above the rounding errors in a flow, relative to its size.
constexpr double rounding_margin = 1e-10;

// The flow network's edges. Cutting edge i costs `costs[i]` plus the price of `bytes[i]`.
struct Edges {
  int node_count = 2;
  std::vector<int> op_node;  // each op's node, or -1
  std::vector<FlowEdge> ends;
  std::vector<double> costs;
  std::vector<Bytes> bytes;

  void add(int from, int to, double cost, Bytes size = 0) {
    ends.push_back({from, to});
    costs.push_back(cost);
    bytes.push_back(size);
  }
};

double cost_to_repeat(const Problem::Op& op, OpId pivot, const Kin& kin) {
  const bool overwritten = std::ranges::any_of(op.later, [&](Precedence rule) {
    return rule.kind == Precedence::Kind::every_run &&
           (rule.op == pivot || kin.ancestors[rule.op] != 0);
  });
  return op.runs_once || overwritten ? FlowNetwork::unlimited : op.cost;
}

// An op that is unrelated to the pivot may first run after it, so it has no edge from the source.
Edges make_edges(const Problem& problem, OpId pivot) {
  const Kin kin = find_kin(problem, std::span(&pivot, 1));
  std::vector<Bytes> held_bytes;
  for (const Problem::Tensor& tensor : problem.tensors) held_bytes.push_back(tensor.bytes);
  for (const Input& input : problem.ops[pivot].inputs) held_bytes[input.tensor] = input.reused;

  Edges edges{.op_node = std::vector(problem.ops.size(), -1)};
  std::vector<int> targets;
  for (OpId id = problem.op_count() - 1; id >= 0; --id) {
    if (id == pivot || kin.descendants[id] != 0) continue;
    int& node = edges.op_node[id];
    for (const TensorId output : problem.ops[id].outputs) {
      targets.clear();
      for (const OpId reader : problem.tensors[output].readers) {
        if (edges.op_node[reader] >= 0) targets.push_back(edges.op_node[reader]);
      }
      if (needed_after(problem.tensors[output], kin) != 0) targets.assign(1, FlowNetwork::sink);
      if (targets.empty() || held_bytes[output] == 0) continue;
      if (node < 0) node = edges.node_count++;
      const int fork = targets.size() == 1 ? targets[0] : edges.node_count++;
      edges.add(node, fork, 0, held_bytes[output]);
      if (targets.size() == 1) continue;
      for (const int target : targets) edges.add(fork, target, FlowNetwork::unlimited);
    }
    if (node >= 0 && kin.ancestors[id] != 0) {
      edges.add(FlowNetwork::source, node, cost_to_repeat(problem.ops[id], pivot, kin));
    }
  }
  return edges;
}

// A cut, given by the network's nodes on the sink's side.
struct Choice {
  std::vector<bool> sink_side;
  double cost = 0;
  Bytes peak_bytes = 0;
};

// Nodes that can join the sink's side whatever the other parts do.
struct Part {
  std::vector<int> nodes;
  Bytes freed = 0;
};

// The connected sets of the nodes that are on the sink's side only in `after`.
std::vector<Part> find_parts(const Edges& edges, const std::vector<bool>& before,
                             const std::vector<bool>& after) {
  const auto joins = [&](int node) { return after[node] && !before[node]; };
  std::vector<int> parent(edges.node_count);
  std::iota(parent.begin(), parent.end(), 0);
  const auto root = [&](int node) {
    while (parent[node] != node) node = parent[node] = parent[parent[node]];
    return node;
  };
  for (const auto [from, to] : edges.ends) {
    if (joins(from) && joins(to)) parent[root(from)] = root(to);
  }
  std::map<int, Part> parts;
  for (int node = 0; node < edges.node_count; ++node) {
    if (joins(node)) parts[root(node)].nodes.push_back(node);
  }
  for (std::size_t edge = 0; edge < edges.ends.size(); ++edge) {
    const auto [from, to] = edges.ends[edge];
    if (joins(from) && before[to]) parts[root(from)].freed += edges.bytes[edge];
    if (joins(to) && !before[from] && !after[from]) parts[root(to)].freed -= edges.bytes[edge];
  }
  std::vector<Part> result;
  result.reserve(parts.size());
  for (auto& entry : parts) result.push_back(std::move(entry.second));
  return result;
}

class Cutter {
 public:
  Cutter(const Problem& problem, OpId pivot, const std::function<bool()>& should_stop)
      : edges_(make_edges(problem, pivot)),
        network_(edges_.node_count, edges_.ends),
        pivot_bytes_(least_memory(problem, pivot)),
        work_limit_(10'000'000 + 200 * std::ssize(edges_.ends)),
        should_stop_(should_stop) {}

  Bytes pivot_bytes() const { return pivot_bytes_; }

  // A lower bound on every cut at the last price, even if the flow was stopped early.
  double proven() const { return network_.flow() * (1 - rounding_margin); }

  // Returns the cheapest choice at a price, or nothing if that takes too long. Without
  // `counts_costs` it returns the choice that holds the fewest bytes.
  std::optional<Choice> cut(double price, bool counts_costs = true) {
    std::vector<double> capacities = edges_.costs;
    for (std::size_t edge = 0; edge < capacities.size(); ++edge) {
      if (!counts_costs && capacities[edge] != FlowNetwork::unlimited) capacities[edge] = 0;
      capacities[edge] += price * static_cast<double>(edges_.bytes[edge]);
    }
    network_.set_capacities(capacities);
    if (!network_.maximize([&] { return network_.work() > work_limit_ || should_stop_(); })) {
      return std::nullopt;
    }
    std::vector<bool> sink_side(edges_.node_count);
    for (int node = 0; node < edges_.node_count; ++node) {
      sink_side[node] = network_.is_on_sink_side(node);
    }
    return weigh(std::move(sink_side));
  }

  // Equal blocks tie at one price, so the best choices may lie far to either side of the budget.
  // This brings both near it, by giving `over` only as many of `under`'s parts as the budget needs.
  void narrow(Choice& over, Choice& under, Bytes budget) const {
    std::vector<Part> parts = find_parts(edges_, over.sink_side, under.sink_side);
    std::ranges::stable_sort(parts, std::greater(), &Part::freed);
    const auto take = [](const Part& part, std::vector<bool>& sink_side) {
      for (const int node : part.nodes) sink_side[node] = true;
    };
    std::vector<bool> sink_side = over.sink_side;
    Bytes excess = over.peak_bytes - budget;
    const Part* last = nullptr;  // the smallest that is left, which is enough to fit
    for (const Part& part : parts) {
      if (part.freed >= excess) {
        last = &part;
      } else if (part.freed > 0) {
        take(part, sink_side);
        excess -= part.freed;
      }
    }
    over = weigh(sink_side);
    if (last == nullptr) return;
    take(*last, sink_side);
    under = weigh(std::move(sink_side));
  }

  Cut describe(const Choice& choice) const {
    Cut result{.cost = choice.cost, .peak_bytes = choice.peak_bytes};
    for (const int node : edges_.op_node) {
      result.runs_again.push_back(node >= 0 && choice.sink_side[node]);
    }
    return result;
  }

 private:
  Choice weigh(std::vector<bool> sink_side) const {
    Choice choice{.sink_side = std::move(sink_side), .peak_bytes = pivot_bytes_};
    for (std::size_t edge = 0; edge < edges_.ends.size(); ++edge) {
      const FlowEdge ends = edges_.ends[edge];
      if (choice.sink_side[ends.from] || !choice.sink_side[ends.to]) continue;
      choice.cost += edges_.costs[edge];
      choice.peak_bytes += edges_.bytes[edge];
    }
    return choice;
  }

  Edges edges_;
  FlowNetwork network_;
  Bytes pivot_bytes_;
  std::int64_t work_limit_;
  const std::function<bool()>& should_stop_;
};

}  // namespace

PivotBound bound_at(const Problem& problem, OpId pivot, Bytes budget,
                    const std::function<bool()>& should_stop) {
  Cutter cutter(problem, pivot, should_stop);
  std::optional<Choice> under = cutter.cut(1, false);
  PivotBound bound{.pivot = pivot,
                   .peak_bytes = cutter.pivot_bytes() + std::llround(cutter.proven() - 0.25)};
  std::optional<Choice> over = cutter.cut(0);
  if (!under || !over || under->peak_bytes > budget || over->peak_bytes <= budget) return bound;

  // A choice's total is linear in the price. Try the price at which the two best so far are equal.
  const auto room = static_cast<double>(budget - cutter.pivot_bytes());
  for (int round = 0; round < max_prices; ++round) {
    const double price =
        (under->cost - over->cost) / static_cast<double>(over->peak_bytes - under->peak_bytes);
    if (price <= 0) break;
    const double reachable = over->cost + price * static_cast<double>(over->peak_bytes - budget);
    std::optional<Choice> cut = cutter.cut(price);
    bound.overhead = std::max(bound.overhead, cutter.proven() - price * room);
    bound.price = price;
    if (!cut || reachable - bound.overhead < close_enough) break;
    (cut->peak_bytes > budget ? over : under) = std::move(cut);
  }
  cutter.narrow(*over, *under, budget);
  bound.cuts = {cutter.describe(*over), cutter.describe(*under)};
  return bound;
}

}  // namespace remate
