#include "libtorch/replay.hpp"

#include <ATen/core/LegacyTypeDispatch.h>

#include <algorithm>

#include "libtorch/layout.hpp"
#include "runtime/heap.hpp"

namespace remate::libtorch {

Replay::Replay(Program program, Trace trace)
    : program_(std::move(program)),
      residents_(std::move(trace.residents)),
      actions_(std::move(trace.actions)),
      slot_count_(residents_.size()) {
  for (const Instruction& instruction : program_.instructions)
    slot_count_ += instruction.outputs.size();
}

bool Replay::is_stale() const {
  return std::ranges::any_of(residents_, [](const at::Tensor& each) {
    return each.defined() && each.dim() > 0 && each.use_count() == 1 && each.storage().unique();
  });
}

void Replay::perform(const Instruction& instruction, Slots& slots) const {
  using Kind = Instruction::Kind;
  const auto& [kind, node, inputs, outputs, repeat, spent, step] = instruction;
  if (kind == Kind::free) {
    for (const Slot slot : inputs) slots.tensors[slot].reset();
  } else if (kind == Kind::copy) {
    slots.tensors[outputs[0]] = copy_storage(slots.tensors[inputs[0]]);
  } else if (kind == Kind::save_random) {
    slots.states.emplace(outputs[0], RandomState(actions_[node].generators));
  } else if (kind == Kind::restore_random) {
    slots.states.at(inputs[0]).restore();
  } else {
    Tensors given;
    given.reserve(inputs.size());
    for (const Slot slot : inputs) given.push_back(slots.tensors[slot]);
    Tensors made = actions_[node].run(given, repeat);
    for (std::size_t at = 0; at < outputs.size(); ++at)
      slots.tensors[outputs[at]] = std::move(made[at]);
    for (const Slot slot : outputs) watch_heap(static_cast<Bytes>(slots.tensors[slot].nbytes()));
  }
}

Tensors Replay::operator()(const Tensors& batch) const {
  // Autograd and autocast stay off, since the recorded ops already include backward and the casts.
  const at::AutoDispatchBelowADInplaceOrView below_autograd;
  const c10::impl::ExcludeDispatchKeyGuard no_casts(c10::autocast_dispatch_keyset);
  Slots slots{residents_};
  slots.tensors.resize(slot_count_);
  std::ranges::copy(batch, slots.tensors.begin());
  for (const Instruction& instruction : program_.instructions) perform(instruction, slots);
  Tensors results;
  for (const Slot slot : program_.results) results.push_back(slots.tensors[slot]);
  return results;
}

}  // namespace remate::libtorch
