// The code that carries out one recorded call when a plan is replayed.
#pragma once

#include <ATen/core/Generator.h>

#include <functional>
#include <optional>
#include <vector>

#include "libtorch/call.hpp"
#include "libtorch/layout.hpp"
#include "libtorch/probe.hpp"

namespace remate::libtorch {

struct Action {
  std::function<Tensors(Tensors& inputs, bool is_repeat)> run;  // returns the node's outputs
  std::vector<at::Generator> generators;                        // that a repeat rewinds
};

// A foreign op is held to its finding: it throws UnsupportedError if it does more on real values.
Action as_action(const Call& call, const Finding& finding);

// For an op that reads only its input's layout, an action that needs no input.
std::optional<Action> as_filler(const Call& call, const Layout& layout);

}  // namespace remate::libtorch
