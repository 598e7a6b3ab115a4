// One call of an op, with its tensors taken out.
#pragma once

#include <ATen/core/Generator.h>
#include <ATen/core/dispatch/Dispatcher.h>
#include <ATen/core/stack.h>

#include <functional>
#include <string>
#include <vector>

#include "aten/rules.hpp"

namespace remate::libtorch {

using Tensors = std::vector<at::Tensor>;

// The defined tensors among these values, lists included.
Tensors tensors_in(const torch::jit::Stack& values);

// Returns the values with their tensors replaced by `tensors`, in the order of tensors_in.
torch::jit::Stack with_tensors(const torch::jit::Stack& values, const Tensors& tensors);

class Call {
 public:
  // Takes the op's arguments off the stack, and hands back their tensors.
  Call(const c10::OperatorHandle& op, torch::jit::Stack& stack, Tensors& inputs);

  torch::jit::Stack operator()(const Tensors& inputs) const;

  const std::string& name() const { return op_.schema().name(); }  // "aten::add"
  std::string kind() const;                                        // "add"
  bool has_tag(at::Tag tag) const { return op_.hasTag(tag); }
  bool only_views() const;
  // A foreign op is one from outside ATen, so nothing vouches for its schema and tags.
  bool is_foreign() const { return !name().starts_with("aten::"); }
  std::string aten_kind() const { return is_foreign() ? "" : kind(); }
  AtenRule rule() const { return aten_rule(aten_kind()); }
  bool runs_once() const;

  // Whether the op may draw random numbers. Any foreign op may, perhaps only on some values.
  bool may_draw() const;
  // The devices, each with its index, whose default generators the call can reach.
  std::vector<at::Device> devices(const Tensors& inputs, at::Device step_device) const;
  // The generators that the call may draw from: those devices' defaults, and any that it is passed.
  std::vector<at::Generator> generators(const Tensors& inputs, at::Device step_device) const;

  // The positions of the inputs that the op writes, and of the running statistics that it updates.
  const std::vector<std::size_t>& writes() const { return writes_; }
  const std::vector<std::size_t>& statistics() const { return statistics_; }

  // A key that is equal for calls that run the same kernel on the same sizes.
  std::string key(const Tensors& inputs) const;

 private:
  const c10::IValue* named(const char* argument) const;

  c10::OperatorHandle op_;
  torch::jit::Stack arguments_;  // their tensors are placeholders
  bool grad_mode_;               // the CPU's LSTM returns its workspace only if this is on
  std::vector<std::size_t> writes_;
  std::vector<std::size_t> statistics_;  // running statistics, whose update the schema hides
};

}  // namespace remate::libtorch
