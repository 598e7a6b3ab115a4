#include "libtorch/call.hpp"

#include <ATen/Context.h>
#include <ATen/ScalarOps.h>
#include <c10/core/GradMode.h>
#include <c10/core/impl/VirtualGuardImpl.h>

#include <algorithm>
#include <sstream>

#include "libtorch/layout.hpp"

namespace remate::libtorch {
namespace {

bool is_defined_tensor(const c10::IValue& value) {
  return value.isTensor() && value.toTensor().defined();
}

bool may_hold_tensors(const c10::IValue& value) {
  return value.isTensorList() || value.isOptionalTensorList();
}

// Plain "cuda" means the current device, which may be another one when the call is replayed.
at::Device with_index(at::Device device) {
  if (device.has_index() || device.is_cpu() || device.is_meta()) return device;
  return c10::impl::VirtualGuardImpl(device.type()).getDevice();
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

Call::Call(const c10::OperatorHandle& op, torch::jit::Stack& stack, Tensors& inputs)
    : op_(op), grad_mode_(c10::GradMode::is_enabled()) {
  const std::vector<c10::Argument>& declared = op.schema().arguments();
  const torch::jit::Stack given = torch::jit::pop(stack, declared.size());
  inputs = tensors_in(given);
  static const at::Tensor placeholder = Layout{.shape = {0}, .strides = {1}}.ghost(0);
  arguments_ = with_tensors(given, Tensors(inputs.size(), placeholder));
  for (c10::IValue& value : arguments_) {
    if (value.isDevice()) value = with_index(value.toDevice());
  }

  const AtenRule known = rule();
  const c10::IValue* training = named("training");
  const bool advances = known.hides_statistics && (!training || training->toBool());
  std::size_t place = 0;
  for (std::size_t at = 0; at < declared.size(); ++at) {
    const c10::AliasInfo* alias = declared[at].alias_info();
    const bool is_written =
        (alias != nullptr && alias->isWrite()) || declared[at].name() == known.hidden_write;
    for (std::size_t left = tensors_in({given[at]}).size(); left > 0; --left, ++place) {
      if (is_written) writes_.push_back(place);
      if (advances && declared[at].name().starts_with("running_")) statistics_.push_back(place);
    }
  }
}

torch::jit::Stack Call::operator()(const Tensors& inputs) const {
  torch::jit::Stack stack = with_tensors(arguments_, inputs);
  const c10::AutoGradMode as_recorded(grad_mode_);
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
  return (alias != nullptr && !alias->isWrite()) || rule().hides_view;
}

bool Call::runs_once() const {
  if (!rule().has_own_random_state) return rule().decides;
  return named("dropout")->toDouble() > 0 && named("train")->toBool();
}

bool Call::may_draw() const {
  if (is_foreign()) return true;
  const c10::IValue* dropout = named("dropout_p");
  return has_tag(at::Tag::nondeterministic_seeded) && (!dropout || dropout->toDouble() > 0);
}

std::vector<at::Device> Call::devices(const Tensors& inputs, at::Device step_device) const {
  std::vector<at::Device> found{at::kCPU};
  const auto add = [&](at::Device device) {
    if (device.is_cpu() || device.is_meta() || std::ranges::count(found, device) > 0) return;
    found.push_back(device);
  };
  for (const c10::IValue& value : arguments_) {
    if (value.isDevice()) add(value.toDevice());
  }
  for (const at::Tensor& input : inputs) add(input.device());
  if (is_foreign()) add(step_device);
  return found;
}

std::vector<at::Generator> Call::generators(const Tensors& inputs, at::Device step_device) const {
  std::vector<at::Generator> found;
  if (!may_draw()) return found;
  for (const c10::IValue& value : arguments_) {
    if (value.isGenerator()) found.push_back(value.toGenerator());
  }
  for (const at::Device device : devices(inputs, step_device)) {
    found.push_back(at::globalContext().defaultGenerator(device));
  }
  return found;
}

std::string Call::key(const Tensors& inputs) const {
  std::ostringstream text;
  text << op_.operator_name() << ' ' << grad_mode_;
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
