#include "libtorch/action.hpp"

#include <algorithm>

#include "libtorch/pointers.hpp"
#include "remate/libtorch.hpp"

namespace remate::libtorch {
namespace {

bool is_as_found(const torch::jit::Stack& results, const Finding& finding) {
  const auto is_same_number = [](const c10::IValue& given, const c10::IValue& found) {
    return !(found.isScalar() || found.isIntList() || found.isDoubleList()) || given == found;
  };
  const auto lies_alike = [](const at::Tensor& given, const Finding::Output& found) {
    return found.input || Layout::of(given) == found.layout;
  };
  return std::ranges::equal(results, finding.results, is_same_number) &&
         std::ranges::equal(tensors_in(results), finding.outputs, lies_alike);
}

torch::jit::Stack call_as_found(const Call& call, const Finding& finding, const Tensors& inputs) {
  const WriteWatch watch(inputs);
  torch::jit::Stack results = call(inputs);
  for (const std::size_t place : watch.written()) {
    const auto shares = [&](std::size_t at) { return inputs[at].is_alias_of(inputs[place]); };
    if (std::ranges::any_of(finding.writes, shares)) continue;
    throw UnsupportedError(call.name() +
                           " writes to an input on some values only: declare that in its schema, "
                           "as Tensor(a!), or read it with const_data_ptr()");
  }
  if (!is_as_found(results, finding)) {
    throw UnsupportedError(call.name() +
                           " returns a size or a number that depends on data: make it return "
                           "tensors of a fixed size");
  }
  return results;
}

}  // namespace

Action as_action(const Call& call, const Finding& finding) {
  return {[call, finding, is_foreign = call.is_foreign()](Tensors& inputs, bool is_repeat) {
    for (const std::size_t at : call.statistics()) {
      if (is_repeat) inputs[at] = inputs[at].clone();
    }
    const Tensors results =
        tensors_in(is_foreign ? call_as_found(call, finding, inputs) : call(inputs));
    Tensors outputs;
    for (std::size_t at = 0; at < finding.outputs.size(); ++at) {
      if (!finding.outputs[at].input && !finding.outputs[at].twin)
        outputs.push_back(results.at(at));
    }
    return outputs;
  }};
}

std::optional<Action> as_filler(const Call& call, const Layout& layout) {
  const auto found = aten_fillers().find(call.aten_kind());
  if (found == aten_fillers().end()) return std::nullopt;
  return Action{[layout, filler = found->second](Tensors&, bool) -> Tensors {
    return {filler ? layout.empty().fill_(*filler) : layout.empty()};
  }};
}

}  // namespace remate::libtorch
