// Follows a plan's instructions.
#pragma once

#include <map>
#include <vector>

#include "libtorch/random_state.hpp"
#include "libtorch/trace.hpp"
#include "schedule/lower.hpp"

namespace remate::libtorch {

class Replay {
 public:
  Replay(Program program, Trace trace);

  // Whether it alone keeps a tensor that the model has let go of, outside any budget.
  bool is_stale() const;

  // Returns the loss, and then the tensors that escape.
  Tensors operator()(const Tensors& batch) const;

 private:
  struct Slots {
    Tensors tensors;
    std::map<Slot, RandomState> states;
  };

  void perform(const Instruction& instruction, Slots& slots) const;

  Program program_;
  Tensors residents_;
  std::vector<Action> actions_;
  std::size_t slot_count_;
};

}  // namespace remate::libtorch
