#include "bound/flow.hpp"

#include <algorithm>
#include <numeric>

namespace remate {

FlowNetwork::FlowNetwork(int node_count, std::span<const FlowEdge> edges)
    : arcs_(2 * edges.size()), first_arc_(node_count + 1), distance_(node_count) {
  for (const FlowEdge& edge : edges) {
    ++first_arc_[edge.from + 1];
    ++first_arc_[edge.to + 1];
  }
  std::partial_sum(first_arc_.begin(), first_arc_.end(), first_arc_.begin());
  std::vector<int> next = first_arc_;
  for (const FlowEdge& edge : edges) {
    const int forward = next[edge.from]++;
    const int backward = next[edge.to]++;
    arcs_[forward] = {edge.to, backward};
    arcs_[backward] = {edge.from, forward};
    arc_of_edge_.push_back(forward);
  }
}

void FlowNetwork::set_capacities(std::span<const double> capacities) {
  for (std::size_t edge = 0; edge < capacities.size(); ++edge) {
    Arc& arc = arcs_[arc_of_edge_[edge]];
    arc.room = capacities[edge];
    arcs_[arc.reverse].room = 0;
  }
  flow_ = 0;
}

bool FlowNetwork::maximize(const std::function<bool()>& give_up) {
  while (measure_distances()) {
    if (give_up()) return false;
    push_blocking_flow();
  }
  return true;
}

// The search does not pass through the source, so each of its arcs that can reach the sink is used
// in the same round, however far away. That takes far fewer rounds than shortest paths alone.
bool FlowNetwork::measure_distances() {
  std::ranges::fill(distance_, -1);
  distance_[sink] = 0;
  std::vector<int> queue{sink};
  bool reached = false;
  for (std::size_t at = 0; at < queue.size(); ++at) {
    const int node = queue[at];
    for (int index = first_arc_[node]; index < first_arc_[node + 1]; ++index) {
      const Arc& arc = arcs_[index];
      if (distance_[arc.to] >= 0 || arcs_[arc.reverse].room <= 0) continue;
      if (arc.to == source) {
        reached = true;
      } else {
        distance_[arc.to] = distance_[node] + 1;
        queue.push_back(arc.to);
      }
    }
  }
  work_ += std::ssize(arcs_);
  return reached;
}

void FlowNetwork::push_blocking_flow() {
  std::vector<int> next = first_arc_;
  std::vector<int> path;
  for (int node = source;; node = path.empty() ? source : arcs_[path.back()].to) {
    ++work_;
    if (node == sink) {
      const auto narrowest =
          std::ranges::min_element(path, {}, [&](int index) { return arcs_[index].room; });
      const double amount = arcs_[*narrowest].room;
      for (const int index : path) {
        arcs_[index].room -= amount;
        arcs_[arcs_[index].reverse].room += amount;
      }
      flow_ += amount;
      work_ += std::ssize(path);
      path.erase(narrowest, path.end());
      continue;
    }
    const auto leads_on = [&](const Arc& arc) {
      const int distance = distance_[arc.to];
      return arc.room > 0 && distance >= 0 && (node == source || distance == distance_[node] - 1);
    };
    while (next[node] < first_arc_[node + 1] && !leads_on(arcs_[next[node]])) ++next[node];
    if (next[node] < first_arc_[node + 1]) {
      path.push_back(next[node]);
    } else if (node == source) {
      return;
    } else {
      distance_[node] = -1;
      path.pop_back();
    }
  }
}

}  // namespace remate
