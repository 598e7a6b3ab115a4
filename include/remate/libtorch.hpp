// Trains a libtorch model within a memory budget. Link to remate::libtorch.
#pragma once

#include <ATen/core/Tensor.h>
#include <torch/nn/module.h>
#include <torch/optim/optimizer.h>

#include <cstdint>
#include <functional>
#include <memory>
#include <optional>
#include <string>
#include <utility>
#include <vector>

#include "remate/plan.hpp"

namespace remate::libtorch {

// The step does something whose memory or result Remate cannot guarantee.
class UnsupportedError : public Error {
 public:
  using Error::Error;
};

struct Options {
  std::string budget = "auto";  // "8GiB", "8e9", "50%", "min" or "auto"
  int verbose = 1;  // 0: silent; 1: the plan for the largest batch so far; 2: every plan
  std::optional<double> time_limit;
  std::uint64_t seed = 0;
  // For an optimizer that is not one of libtorch's: the bytes of its state and its temporaries.
  std::optional<Bytes> optimizer_bytes;
};

struct Measurement {
  Bytes added_bytes = 0;  // the allocator's peak above its level on entry
  double seconds = 0;
};

// Calls the function once. On the CPU it sees what the calling thread allocates.
Measurement measure(const std::function<void()>& function, at::Device device = at::kCPU);

// A training step over a list of tensors. The optimizer must outlive it.
class AnyStep {
 public:
  using Loss = std::function<at::Tensor(const std::vector<at::Tensor>& batch)>;

  // `loss` runs the model on a batch. It is called once a step, on tensors without data.
  AnyStep(std::shared_ptr<torch::nn::Module> model, Loss loss, torch::optim::Optimizer& optimizer,
          const Options& options = {});
  AnyStep(AnyStep&&) noexcept;
  AnyStep& operator=(AnyStep&&) noexcept;
  ~AnyStep();

  // Does zero_grad, forward, backward and the optimizer's step, and returns the loss. Throws
  // BudgetError or UnsupportedError before any weight changes.
  at::Tensor train(const std::vector<at::Tensor>& batch);

  // These describe the latest call, and throw InputError before the first.
  const Plan& plan() const;
  const Graph& graph() const;
  std::string table() const;

  // Drops the plans, and the tensors that only they hold.
  void forget();

 private:
  class State;
  std::unique_ptr<State> state_;
};

// A step that is called with the model's inputs and then the target.
template <std::size_t Inputs = 1>
class Step : public AnyStep {
 public:
  using AnyStep::AnyStep;

  template <typename... Tensors>
  requires(sizeof...(Tensors) == Inputs + 1) at::Tensor operator()(const Tensors&... batch) {
    return train({batch...});
  }
};

// `model` is a module holder or a shared pointer, and `loss` is called as loss(output, target).
// For a model with two inputs, write compile_step<2>.
template <std::size_t Inputs = 1, typename Model, typename Loss>
Step<Inputs> compile_step(Model model, Loss loss, torch::optim::Optimizer& optimizer,
                          const Options& options = {}) {
  std::shared_ptr<torch::nn::Module> module = model->shared_from_this();
  auto on_batch = [model, loss](const std::vector<at::Tensor>& batch) mutable -> at::Tensor {
    const auto forward = [&]<std::size_t... At>(std::index_sequence<At...>) {
      return model->forward(batch[At]...);
    };
    return loss(forward(std::make_index_sequence<Inputs>()), batch.back());
  };
  return {std::move(module), std::move(on_batch), optimizer, options};
}

}  // namespace remate::libtorch
