#include "capture/builder.hpp"

#include <fmt/format.h>

#include <algorithm>
#include <utility>

#include "capture/fold.hpp"
#include "graph/text.hpp"
#include "remate/errors.hpp"

namespace remate {

ValueId GraphBuilder::add_resident(std::string name, ValueRecord value) {
  const auto id = static_cast<ValueId>(values_.size());
  value.bytes = block_bytes(value.bytes, rounding_);
  values_.push_back({.record = std::move(value), .storage = id});
  resident_names_[id] = std::move(name);
  return id;
}

std::vector<ValueId> GraphBuilder::add_node(NodeRecord record) {
  const auto id = static_cast<NodeId>(nodes_.size());
  const std::string name = "op " + quote(record.name);
  check_values(record.inputs, name);
  const auto must_be_input = [&](ValueId value) {
    if (std::find(record.inputs.begin(), record.inputs.end(), value) != record.inputs.end()) return;
    throw InputError(fmt::format("{} changes or views value {}, not an input of it", name, value));
  };
  for (const ValueId value : record.writes) must_be_input(value);
  for (const ValueId value : record.reusable) must_be_input(value);
  for (const NodeId earlier : record.after) {
    if (earlier < 0 || earlier >= id) throw InputError(name + " comes after an unknown op");
  }

  std::size_t views = 0;
  for (const ValueRecord& output : record.outputs) {
    if (!output.view_of) continue;
    must_be_input(*output.view_of);
    ++views;
  }
  const bool is_view =
      views == record.outputs.size() && record.writes.empty() && record.effect == Effect::none;
  if (views > 0 && !is_view) throw InputError(name + " returns a view and also computes");

  const auto first_output = static_cast<ValueId>(values_.size());
  std::vector<ValueId> outputs;
  record.workspace = block_bytes(record.workspace, rounding_);
  for (ValueRecord& output : record.outputs) {
    if (!is_view) output.bytes = block_bytes(output.bytes, rounding_);
    outputs.push_back(static_cast<ValueId>(values_.size()));
    const ValueId storage = output.view_of ? values_[*output.view_of].storage : outputs.back();
    values_.push_back({.record = output, .node = id, .storage = storage});
  }
  nodes_.push_back({.record = std::move(record), .first_output = first_output, .is_view = is_view});
  return outputs;
}

Capture GraphBuilder::build(std::string name, const std::vector<ValueId>& results,
                            const std::vector<ValueId>& kept) const {
  check_values(results, "the step's result");
  check_values(kept, "the step's result");
  Capture capture{.nodes = nodes_, .values = values_, .results = results};
  capture.graph.name = std::move(name);
  for (const auto& [value, resident_name] : resident_names_) {
    capture.residents[value] = static_cast<TensorId>(capture.graph.tensors.size());
    capture.graph.tensors.push_back({resident_name, values_[value].record.bytes});
  }
  fold(capture, kept);
  validate(capture.graph);
  return capture;
}

void GraphBuilder::check_values(const std::vector<ValueId>& ids, const std::string& user) const {
  for (const ValueId id : ids) {
    if (id < 0 || id >= std::ssize(values_)) {
      throw InputError(fmt::format("{} uses the unknown value {}", user, id));
    }
  }
}

}  // namespace remate
