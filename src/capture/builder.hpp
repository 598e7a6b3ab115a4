// Turns a front end's records into a Graph. fold.hpp shows what becomes of views and writes.
#pragma once

#include <map>
#include <string>
#include <vector>

#include "capture/records.hpp"

namespace remate {

inline constexpr NodeId no_node = -1;

struct Value {
  ValueRecord record;
  NodeId node = no_node;  // the node that makes the value, or no_node for a resident
  ValueId storage = 0;    // the value that owns the storage: this one, unless it is a view
};

struct Node {
  NodeRecord record;
  ValueId first_output = 0;  // its outputs have consecutive ids
  bool is_view = false;      // a view gets no op in the graph, and is rebuilt where it is read
};

// Which tensor of the graph each storage stands for at one point of the step.
using Versions = std::map<ValueId, TensorId>;

// A graph, and what lowering needs to map its plan back to the framework's ops.
struct Capture {
  struct Source {
    NodeId node = no_node;
    Versions reads;
    Versions writes;  // the new tensors of the produced storages that it changes
  };

  Graph graph;
  std::vector<Source> sources;  // for each op
  std::vector<Node> nodes;
  std::vector<Value> values;
  Versions residents;
  std::vector<ValueId> results;
  Versions result_reads;
};

class GraphBuilder {
 public:
  explicit GraphBuilder(Rounding rounding = Rounding::none) : rounding_(rounding) {}

  ValueId add_resident(std::string name, ValueRecord value);

  // Returns the ids of the node's outputs. Nodes are numbered from 0 in the order of these calls.
  std::vector<ValueId> add_node(NodeRecord record);

  // Ops that neither the results nor an effect need are left out. `kept` values are not returned,
  // but something else holds them from their making to the end.
  Capture build(std::string name, const std::vector<ValueId>& results,
                const std::vector<ValueId>& kept = {}) const;

 private:
  void check_values(const std::vector<ValueId>& ids, const std::string& user) const;

  Rounding rounding_;
  std::vector<Value> values_;
  std::vector<Node> nodes_;
  std::map<ValueId, std::string> resident_names_;
};

}  // namespace remate
