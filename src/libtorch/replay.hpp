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

  // Whether only this replay keeps alive a tensor that the model has dropped and no budget counts.
  bool is_stale() const;

  // Runs the step. Returns the loss, and then the tensors that the step's own code keeps.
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
