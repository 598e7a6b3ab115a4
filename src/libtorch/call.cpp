#include "libtorch/call.hpp"

#include <ATen/Context.h>
#include <ATen/ScalarOps.h>

#include <sstream>

#include "aten/rules.hpp"
#include "libtorch/layout.hpp"

namespace remate::libtorch {
namespace {

bool is_defined_tensor(const c10::IValue& value) {
  return value.isTensor() && value.toTensor().defined();
}

bool may_hold_tensors(const c10::IValue& value) {
  return value.isTensorList() || value.isOptionalTensorList();
}

}  // namespace

Tensors tensors_in(const torch::jit::Stack& values) {
  Tensors tensors;
  for (const c10::IValue& value : values) {
    if (is_defined_tensor(value)) tensors.push_back(value.toTensor());
    if (!may_hold_tensors(value)) continue;
    for (const c10::IValue& entry : value.toListRef()) {
      if (is_defined_tensor(entry)) tensors.push_back(entry.toTensor());
    }
  }
  return tensors;
}

torch::jit::Stack with_tensors(const torch::jit::Stack& values, const Tensors& tensors) {
  torch::jit::Stack filled;
  filled.reserve(values.size());
  auto next = tensors.begin();
  for (const c10::IValue& value : values) {
    if (may_hold_tensors(value)) {
      const c10::impl::GenericList list = value.toList().copy();
      for (std::size_t at = 0; at < list.size(); ++at) {
        if (is_defined_tensor(list.get(at))) list.set(at, *next++);
      }
      filled.emplace_back(list);
    } else {
      filled.push_back(is_defined_tensor(value) ? c10::IValue(*next++) : value);
    }
  }
  return filled;
}

Call::Call(const c10::OperatorHandle& op, torch::jit::Stack& stack, Tensors& inputs) : op_(op) {
  const std::vector<c10::Argument>& declared = op.schema().arguments();
  const torch::jit::Stack given = torch::jit::pop(stack, declared.size());
  inputs = tensors_in(given);
  static const at::Tensor placeholder = Layout{.shape = {0}, .strides = {1}}.ghost(0);
  arguments_ = with_tensors(given, Tensors(inputs.size(), placeholder));

  const c10::IValue* training = named("training");
  const bool advances = aten_rule(kind()).hides_statistics && (!training || training->toBool());
  std::size_t place = 0;
  for (std::size_t at = 0; at < declared.size(); ++at) {
    const c10::AliasInfo* alias = declared[at].alias_info();
    for (std::size_t left = tensors_in({given[at]}).size(); left > 0; --left, ++place) {
      if (alias != nullptr && alias->isWrite()) writes_.push_back(place);
      if (advances && declared[at].name().starts_with("running_")) statistics_.push_back(place);
    }
  }
}

torch::jit::Stack Call::operator()(const Tensors& inputs) const {
  torch::jit::Stack stack = with_tensors(arguments_, inputs);
  op_.callBoxed(stack);
  return stack;
}

const c10::IValue* Call::named(const char* argument) const {
  const std::optional<int> at = op_.schema().argumentIndexWithName(argument);
  return at ? &arguments_[*at] : nullptr;
}

std::string Call::kind() const {
  return name().substr(name().rfind(':') + 1);
}

bool Call::only_views() const {
  if (has_tag(at::Tag::inplace_view)) return !kind().starts_with("resize");
  const std::vector<c10::Argument>& declared = op_.schema().arguments();
  const c10::AliasInfo* alias = declared.empty() ? nullptr : declared.front().alias_info();
  return (alias != nullptr && !alias->isWrite()) || aten_rule(kind()).hides_view;
}

bool Call::draws() const {
  const c10::IValue* dropout = named("dropout_p");
  return has_tag(at::Tag::nondeterministic_seeded) && (!dropout || dropout->toDouble() > 0);
}

at::Generator Call::generator(at::Device device) const {
  const c10::IValue* own = named("generator");
  return own && own->isGenerator() ? own->toGenerator()
                                   : at::globalContext().defaultGenerator(device);
}

std::string Call::key(const Tensors& inputs) const {
  std::ostringstream text;
  text << op_.operator_name();
  for (const c10::IValue& value : arguments_) {
    text << ' ';
    if (const std::size_t count = tensors_in({value}).size(); count > 0 || value.isGenerator()) {
      text << value.tagKind() << count;
    } else if (!value.isTensor()) {
      text << value;
    }
  }
  for (const at::Tensor& input : inputs) text << ' ' << Layout::of(input).text();
  return text.str();
}

}  // namespace remate::libtorch
