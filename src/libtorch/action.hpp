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
  std::vector<at::Generator> generators;                        // rewound for a repeat
};

// The action of a foreign op throws UnsupportedError if, on real values, the op writes or returns
// anything that its probe did not find.
Action as_action(const Call& call, const Finding& finding);

// Returns an action that needs no input, if the op reads only its input's layout, like zeros_like.
std::optional<Action> as_filler(const Call& call, const Layout& layout);

}  // namespace remate::libtorch
