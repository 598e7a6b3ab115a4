// Maximum flow, by Dinic's method.
#pragma once

#include <cstdint>
#include <functional>
#include <limits>
#include <span>
#include <vector>

namespace remate {

struct FlowEdge {
  int from = 0;
  int to = 0;
};

class FlowNetwork {
 public:
  static constexpr int source = 0;
  static constexpr int sink = 1;
  static constexpr double unlimited = std::numeric_limits<double>::infinity();

  FlowNetwork(int node_count, std::span<const FlowEdge> edges);

  // Starts again from no flow. Every path from the source to the sink must have a limit.
  void set_capacities(std::span<const double> capacities);

  // Adds flow until it is the maximum, and returns true, or until `give_up` says to.
  bool maximize(const std::function<bool()>& give_up);

  double flow() const { return flow_; }
  std::int64_t work() const { return work_; }

  // A node's side of the minimum cut, once `maximize` succeeds. The sink's side is minimal.
  bool is_on_sink_side(int node) const { return distance_[node] >= 0; }

 private:
  struct Arc {
    int to = 0;
    int reverse = 0;
    double room = 0;
  };

  bool measure_distances();
  void push_blocking_flow();

  std::vector<Arc> arcs_;
  std::vector<int> first_arc_;  // of each node, and one past the last
  std::vector<int> arc_of_edge_;
  std::vector<int> distance_;  // to the sink, or -1
  double flow_ = 0;
  std::int64_t work_ = 0;
};

}  // namespace remate
