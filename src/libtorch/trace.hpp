// A step as records for the core, each with the code that carries it out.
#pragma once

#include <vector>

#include "capture/builder.hpp"
#include "libtorch/action.hpp"

namespace remate::libtorch {

struct Trace {
  GraphBuilder builder;
  // The residents' tensors, the batch first. Those of the batch and of mere reserves are undefined.
  Tensors residents;
  std::vector<Action> actions;  // for each node

  ValueId add_resident(std::string name, ValueRecord record, at::Tensor tensor = {}) {
    residents.push_back(std::move(tensor));
    return builder.add_resident(std::move(name), std::move(record));
  }

  std::vector<ValueId> add_node(NodeRecord record, Action action) {
    record.name = (record.layer.empty() ? "" : record.layer + "/") + record.kind + "_" +
                  std::to_string(actions.size());
    actions.push_back(std::move(action));
    return builder.add_node(std::move(record));
  }
};

}  // namespace remate::libtorch
