// The rules that every graph obeys.
#include <fmt/format.h>

#include <algorithm>
#include <set>

#include "graph/limits.hpp"
#include "graph/structure.hpp"
#include "graph/text.hpp"
#include "remate/errors.hpp"
#include "remate/graph.hpp"

namespace remate {
namespace {

class Validator {
 public:
  explicit Validator(const Graph& graph) : graph_(graph), producer_(graph.tensors.size(), no_op) {}

  void run() {
    for (TensorId tensor = 0; tensor < std::ssize(graph_.tensors); ++tensor) {
      const Bytes bytes = graph_.tensors[tensor].bytes;
      if (bytes < 0) {
        throw InputError(fmt::format("{} has negative bytes ({})", tensor_name(tensor), bytes));
      }
      if (!add_bytes(bytes)) throw InputError(tensor_name(tensor) + too_large);
    }
    for (OpId op = 0; op < std::ssize(graph_.ops); ++op) check_figures_and_outputs(op);
    for (OpId op = 0; op < std::ssize(graph_.ops); ++op) {
      check_order(op);
      check_reuses(op);
    }
    for (const TensorId output : graph_.outputs) {
      if (!is_tensor(output)) throw InputError("the graph's outputs " + out_of_range(output));
    }
  }

 private:
  static constexpr const char* too_large = " is too large: sizes must total less than 2^60 bytes";

  std::string op_name(OpId op) const {
    return fmt::format("op {} ({})", op, quote(graph_.ops[op].name));
  }

  std::string tensor_name(TensorId tensor) const {
    return fmt::format("tensor {} ({})", tensor, quote(graph_.tensors[tensor].name));
  }

  std::string out_of_range(TensorId tensor) const {
    return fmt::format("name tensor {}, which is out of range: the graph has {} tensors", tensor,
                       graph_.tensors.size());
  }

  [[noreturn]] void fail(OpId op, const std::string& fault) const {
    throw InputError(op_name(op) + " " + fault);
  }

  bool is_tensor(TensorId tensor) const {
    return tensor >= 0 && tensor < std::ssize(graph_.tensors);
  }

  bool add_bytes(Bytes bytes) {
    if (bytes >= max_total_bytes - total_bytes_) return false;
    total_bytes_ += bytes;
    return true;
  }

  void check_range(OpId op, const char* key, const std::vector<TensorId>& tensors) const {
    for (const TensorId tensor : tensors) {
      if (!is_tensor(tensor)) fail(op, fmt::format("has {} that {}", key, out_of_range(tensor)));
    }
  }

  void check_figures_and_outputs(OpId id) {
    const Op& op = graph_.ops[id];
    if (!(op.cost >= 0 && op.cost <= max_op_cost)) {
      fail(id,
           fmt::format("has cost {}; a cost is not negative and at most {}", op.cost, max_op_cost));
    }
    if (op.workspace < 0) fail(id, fmt::format("has negative workspace ({})", op.workspace));
    if (!add_bytes(op.workspace)) throw InputError("the workspace of " + op_name(id) + too_large);
    check_range(id, "inputs", op.inputs);
    check_range(id, "outputs", op.outputs);
    check_range(id, "overwrites", op.overwrites);
    for (const TensorId output : op.outputs) {
      if (producer_[output] != no_op) {
        throw InputError(fmt::format("{} has two producers: {} and {}", tensor_name(output),
                                     op_name(producer_[output]), op_name(id)));
      }
      producer_[output] = id;
    }
  }

  void check_order(OpId id) const {
    const Op& op = graph_.ops[id];
    for (const TensorId input : op.inputs) {
      if (producer_[input] >= id) {
        fail(id, fmt::format("reads {} before {} produces it: the ops are out of order or form a "
                             "cycle",
                             tensor_name(input), op_name(producer_[input])));
      }
    }
    for (const OpId earlier : op.after) {
      if (earlier < 0 || earlier >= id) {
        fail(id, fmt::format("has op {} in 'after', which is not an earlier op", earlier));
      }
    }
    for (const TensorId tensor : op.overwrites) {
      if (producer_[tensor] != no_op) {
        fail(id, fmt::format("overwrites {}, which is not resident", tensor_name(tensor)));
      }
    }
  }

  void check_reuses(OpId id) const {
    const Op& op = graph_.ops[id];
    if (op.reuses.empty()) return;
    const std::set<TensorId> inputs(op.inputs.begin(), op.inputs.end());
    std::set<TensorId> paired;
    for (const auto [output, input] : op.reuses) {
      if (!is_tensor(output) || producer_[output] != id || !inputs.contains(input)) {
        fail(id, fmt::format("reuses [{}, {}], which is not one of its outputs and one of its "
                             "inputs",
                             output, input));
      }
      for (const TensorId tensor : {output, input}) {
        if (!paired.insert(tensor).second) {
          fail(id, fmt::format("has {} in two 'reuses' pairs", tensor_name(tensor)));
        }
      }
    }
  }

  const Graph& graph_;
  std::vector<OpId> producer_;
  Bytes total_bytes_ = 0;
};

}  // namespace

void validate(const Graph& graph) {
  if (graph.ops.size() > max_ops || graph.tensors.size() > max_tensors) {
    throw InputError(fmt::format("the graph has {} ops and {} tensors; the limits are {} and {}",
                                 graph.ops.size(), graph.tensors.size(), max_ops, max_tensors));
  }
  if (const std::optional<Bandwidth>& rates = graph.bandwidth) {
    const auto is_rate = [](double rate) { return rate >= 1 / max_op_cost && rate <= max_op_cost; };
    const auto is_cost = [](double cost) { return cost >= 0 && cost <= max_op_cost; };
    if (!is_rate(rates->load) || !is_rate(rates->store) || !is_rate(rates->release) ||
        !is_cost(rates->latency) || !is_cost(rates->copy_cost)) {
      throw InputError("a bandwidth's rates must be more than zero, and its costs not negative");
    }
  }
  Validator(graph).run();
}

}  // namespace remate
