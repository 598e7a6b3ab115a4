// Adds the optimizer's update to a step.
#pragma once

#include <torch/optim/optimizer.h>

#include <optional>
#include <vector>

#include "libtorch/trace.hpp"

namespace remate::libtorch {

struct Trained {
  at::Tensor weight;
  ValueId value = 0;
  ValueId gradient = 0;
};

Tensors weights_of(torch::optim::Optimizer& optimizer);

// Returns flags that change whenever the optimizer's memory might. A learning rate does not count.
std::vector<std::int64_t> settings_of(torch::optim::Optimizer& optimizer);

// With one of libtorch's optimizers each weight gets an update of its own, which the planner
// places. Any other runs after backward, and needs `declared_bytes`.
void add_update(Trace& trace, torch::optim::Optimizer& optimizer,
                const std::vector<Trained>& trained, std::optional<Bytes> declared_bytes);

}  // namespace remate::libtorch
