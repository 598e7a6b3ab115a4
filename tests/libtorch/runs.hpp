// Trains a model plainly and within a budget, and compares the two.
#pragma once

#include <ATen/CPUGeneratorImpl.h>
#include <gtest/gtest.h>

#include <set>

#include "models.hpp"
#include "remate/libtorch.hpp"

namespace remate::testing {

namespace optim = torch::optim;
using libtorch::compile_step;
using libtorch::measure;
using libtorch::UnsupportedError;
using Tensors = std::vector<torch::Tensor>;
using Make = std::function<Setup()>;
using MakeOptimizer = std::function<std::unique_ptr<optim::Optimizer>(const Tensors&)>;

template <typename Optimizer, typename Options>
MakeOptimizer optimizer_with(const Options& options) {
  return [=](const Tensors& weights) { return std::make_unique<Optimizer>(weights, options); };
}

inline Bytes bytes_of(const Tensors& tensors) {
  Bytes total = 0;
  for (const torch::Tensor& tensor : tensors) total += static_cast<Bytes>(tensor.nbytes());
  return total;
}

inline Tensors state_of(const nn::Sequential& model) {
  Tensors state = model->parameters();
  for (const torch::Tensor& buffer : model->buffers()) state.push_back(buffer);
  return state;
}

// Unlike values, bytes tell -0.0 from 0.0 and find a NaN equal to itself.
inline std::string bytes_in(const torch::Tensor& tensor) {
  const torch::Tensor dense = tensor.detach().cpu().contiguous();
  return {static_cast<const char*>(dense.const_data_ptr()), dense.nbytes()};
}

inline void expect_equal(const Tensors& ours, const Tensors& theirs) {
  ASSERT_EQ(ours.size(), theirs.size());
  for (std::size_t at = 0; at < ours.size(); ++at)
    EXPECT_TRUE(bytes_in(ours[at]) == bytes_in(theirs[at])) << at;
}

template <typename Kind>
std::string message_of(const std::function<void()>& function) {
  try {
    function();
  } catch (const Kind& error) {
    return error.what();
  }
  return "nothing was thrown";
}

struct Outcome {
  Bytes peak_bytes = 0;  // over all steps, with the first one's capture and probes
  Tensors results;
  Plan plan;
  std::set<std::string> repeated;
};

struct Run {
  Make make;
  MakeOptimizer make_optimizer = optimizer_with<optim::Adam>(optim::AdamOptions());
  // Called before each of the three steps.
  std::function<void(int, Setup&, optim::Optimizer&)> change = [](int, Setup&, optim::Optimizer&) {
  };
  std::optional<Bytes> optimizer_bytes;
  at::Device device = at::kCPU;

  // An empty budget is the plain step.
  Outcome train(const std::string& budget = "") const {
    Setup setup = seeded(make);
    setup.model->to(device);
    setup.x = setup.x.to(device);
    setup.y = setup.y.to(device);
    Outcome outcome;
    const Bytes held = bytes_of(state_of(setup.model)) + bytes_of({setup.x, setup.y});
    const auto steps = [&] {
      const std::unique_ptr<optim::Optimizer> optimizer = make_optimizer(setup.model->parameters());
      auto step = compile_step(setup.model, cross_entropy, *optimizer,
                               {.budget = budget.empty() ? "min" : budget,
                                .verbose = 0,
                                .optimizer_bytes = optimizer_bytes});
      for (int done = 0; done < 3; ++done) {
        change(done, setup, *optimizer);
        outcome.results.push_back(budget.empty()
                                      ? plain_step(setup.model, *optimizer, setup.x, setup.y)
                                      : step(setup.x, setup.y));
      }
      if (budget.empty()) return;
      outcome.plan = step.plan();
      std::set<OpId> seen;
      for (const OpId op : outcome.plan.steps) {
        if (!seen.insert(op).second) outcome.repeated.insert(step.graph().ops[op].kind);
      }
    };
    outcome.peak_bytes = held + measure(steps, device).added_bytes;
    for (const torch::Tensor& tensor : state_of(setup.model)) outcome.results.push_back(tensor);
    outcome.results.push_back(at::globalContext().defaultGenerator(device).get_state());
    return outcome;
  }

  Outcome check(const std::string& budget) const {
    Outcome ours = train(budget);
    EXPECT_LE(ours.peak_bytes, ours.plan.budget_bytes);
    EXPECT_FALSE(ours.repeated.empty());
    expect_equal(ours.results, train().results);
    return ours;
  }
};

// The step must be refused with these words, and leave weights and random state as they were.
template <typename Kind = UnsupportedError>
void expect_refusal(const Make& make, const std::string& words) {
  const Tensors before = state_of(seeded(make).model);
  Setup setup = seeded(make);
  const torch::Tensor random_state = at::detail::getDefaultCPUGenerator().get_state();
  optim::SGD optimizer(setup.model->parameters(), 0.1);
  auto step = compile_step(setup.model, cross_entropy, optimizer, {.verbose = 0});
  const std::string message = message_of<Kind>([&] { step(setup.x, setup.y); });
  EXPECT_NE(message.find(words), std::string::npos) << message;
  expect_equal(state_of(setup.model), before);
  expect_equal({at::detail::getDefaultCPUGenerator().get_state()}, {random_state});
}

}  // namespace remate::testing
