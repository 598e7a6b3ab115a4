// The promises, checked against the allocator and against plain libtorch.
#include <ATen/CPUGeneratorImpl.h>
#include <ATen/autocast_mode.h>
#include <gtest/gtest.h>

#include <fstream>

#include "remate/libtorch.hpp"
#include "remate/report.hpp"
#include "runs.hpp"

namespace remate::testing {
namespace {

void check_network(const Make& make, const std::string& repeated_kind) {
  const Run run{make};
  const Setup setup = seeded(make);
  const Bytes floor = bytes_of(state_of(setup.model)) + bytes_of({setup.x, setup.y}) +
                      3 * bytes_of(setup.model->parameters());  // gradients, and Adam's state
  const Bytes halved = floor + (run.train().peak_bytes - floor) / 2;
  EXPECT_EQ(run.check(std::to_string(halved)).plan.budget_bytes, halved);

  const Outcome smallest = run.check("min");
  EXPECT_LT(smallest.peak_bytes, halved);
  EXPECT_NEAR(smallest.peak_bytes, smallest.plan.peak_bytes, 0.02 * smallest.peak_bytes);
  EXPECT_TRUE(smallest.repeated.contains(repeated_kind));
}

TEST(Libtorch, ResidualNetwork) {
  check_network(residual_network, "native_batch_norm");
}

TEST(Libtorch, TransformerEncoder) {
  check_network(transformer_encoder, "bernoulli_");
}

TEST(Libtorch, MeasureSeesAKnownAllocationAlsoWhenNested) {
  Bytes inner = 0;
  const Bytes outer = measure([&] {
                        const torch::Tensor held = torch::empty({1000});
                        inner = measure([] { torch::empty({500}); }).added_bytes;
                      }).added_bytes;
  EXPECT_EQ(inner, 2000);
  EXPECT_EQ(outer, 6000);
}

struct Tangle : nn::Module {
  torch::Tensor forward(const torch::Tensor& x) {
    calls.add_(1);
    const torch::Tensor y = shared(frozen(shared(x).tanh()));
    const torch::Tensor before = y * 2;
    y.narrow(1, 0, 32).mul_(calls.clone());
    y.t_().t_();
    const Tensors halves = norm(torch::dropout(y, 0.15, is_training())).chunk(2, 1);
    return torch::cat({halves[1], halves[0]}, 1).relu_() + norm(before.sin()) + (left + right) +
           torch::randn_like(x) * torch::tensor({0.5});
  }

  nn::Linear shared = register_module("shared", nn::Linear(64, 64));
  nn::Linear frozen = register_module("frozen", nn::Linear(64, 64));
  nn::Linear unused = register_module("unused", nn::Linear(4, 4));
  nn::BatchNorm1d norm = register_module("norm", nn::BatchNorm1d(64));
  torch::Tensor calls = register_buffer("calls", torch::zeros({}));
  // These two get the very same tensor as their gradient.
  torch::Tensor left = register_parameter("left", torch::randn({64}));
  torch::Tensor right = register_parameter("right", torch::randn({64}));
};

Setup tangled() {
  const auto tangle = std::make_shared<Tangle>();
  tangle->frozen->weight.set_requires_grad(false);
  return perceptron(nn::Sequential(tangle));
}

Setup stateful() {
  return perceptron(nn::Sequential(nn::BatchNorm1d(64), nn::Dropout(0.15)));
}

TEST(Libtorch, ViewsInPlaceOpsAndSharedFrozenAndUnusedWeights) {
  testing::Run{tangled}.check("min");
}

TEST(Libtorch, EachOptimizerIsCounted) {
  const auto wide = [] {  // its weights are as large as its activations
    nn::Sequential model;
    for (int depth = 0; depth < 6; ++depth)
      model->extend(*nn::Sequential(nn::Linear(256, 256), nn::Tanh()));
    return testing::Setup{model, torch::randn({256, 256}), labels(256)};
  };
  for (const MakeOptimizer& optimizer :
       {optimizer_with<optim::SGD>(optim::SGDOptions(0.1)),
        optimizer_with<optim::SGD>(
            optim::SGDOptions(0.1).momentum(0.9).nesterov(true).weight_decay(0.1)),
        optimizer_with<optim::AdamW>(optim::AdamWOptions().amsgrad(true)),
        optimizer_with<optim::RMSprop>(optim::RMSpropOptions().centered(true).momentum(0.9)),
        optimizer_with<optim::Adagrad>(optim::AdagradOptions())}) {
    const Outcome outcome = testing::Run{wide, optimizer}.check("min");
    EXPECT_NEAR(outcome.peak_bytes, outcome.plan.peak_bytes, 300'000);
  }
}

TEST(Libtorch, AnotherOptimizerMustSayWhatItHolds) {
  struct Own : optim::SGD {
    using SGD::SGD;
  };
  testing::Run run{stateful, optimizer_with<Own>(optim::SGDOptions(0.1))};
  EXPECT_NE(message_of<UnsupportedError>([&] { run.train("min"); }).find("optimizer_bytes"),
            std::string::npos);
  run.optimizer_bytes = 0;
  run.check("min");
}

TEST(Libtorch, NewShapesModesAndLearningRatesAreFollowed) {
  testing::Run run{stateful};
  run.change = [](int done, testing::Setup& setup, optim::Optimizer& optimizer) {
    setup.model->train(done != 1);
    optimizer.param_groups().front().options().set_lr(0.01 / (1 + done));
    if (done < 2) return;
    setup.x = setup.x.narrow(0, 100, 1900);
    setup.y = setup.y.narrow(0, 100, 1900);
  };
  run.check("4.5MB");
}

TEST(Libtorch, AutocastIsFollowed) {
  testing::Run run{stateful};
  run.change = [](int done, testing::Setup&, optim::Optimizer&) {
    at::autocast::clear_cache();
    at::autocast::set_autocast_enabled(at::kCPU, done < 2);
  };
  run.check("4.5MB");
}

TEST(Libtorch, TheManualsSampleTrains) {
  auto [model, x, y] = perceptron();
  const auto loss = cross_entropy;
  optim::SGD optimizer(model->parameters(), 0.1);
#include "manual_sample.inc"
  EXPECT_LT(step(x, y).item<float>(), loss_value.item<float>());
}

TEST(Libtorch, WhatDependsOnDataIsRefusedByName) {
  const std::vector<std::pair<std::function<torch::Tensor(torch::Tensor)>, std::string>> cases{
      {[](const torch::Tensor& x) { return x * x.sum().item<float>(); }, "item()"},
      {[](const torch::Tensor& x) { return x + x.nonzero().sum(); }, "aten::nonzero"},
      {[](const torch::Tensor& x) { return x * *x.data_ptr<float>(); }, "data_ptr()"}};
  for (const auto& [function, name] : cases) {
    const auto make = [&, middle = function] {
      return perceptron(nn::Sequential(nn::BatchNorm1d(64), nn::Dropout(), layer(middle)));
    };
    expect_refusal<std::exception>(make, name);
  }
}

TEST(Libtorch, AnImpossibleBudgetChangesNothingAndNamesOneThatWorks) {
  testing::Setup setup = seeded(stateful);
  const torch::Tensor random_state = at::detail::getDefaultCPUGenerator().get_state();
  optim::Adam optimizer(setup.model->parameters());
  Bytes smallest = 0;
  try {
    compile_step(setup.model, cross_entropy, optimizer, {.budget = "1MB"})(setup.x, setup.y);
  } catch (const BudgetError& error) {
    smallest = error.smallest_budget();
  }
  EXPECT_TRUE(random_state.equal(at::detail::getDefaultCPUGenerator().get_state()));
  expect_equal(state_of(setup.model), state_of(seeded(stateful).model));
  ASSERT_GT(smallest, 1'000'000);
  testing::Run{stateful}.check(std::to_string(smallest));
  EXPECT_THROW(compile_step(setup.model, cross_entropy, optimizer, {.budget = "0.5"}), InputError);
}

TEST(Libtorch, TheTableAndTheReportsNameTheLayers) {
  testing::Setup setup = seeded(residual_network);
  optim::Adam optimizer(setup.model->parameters());
  auto step = compile_step(setup.model, nn::CrossEntropyLoss(), optimizer, {.budget = "60%"});
  EXPECT_THROW(step.plan(), InputError);
  ::testing::internal::CaptureStdout();
  step(setup.x, setup.y);
  EXPECT_EQ(::testing::internal::GetCapturedStdout(), step.table() + "\n");
  EXPECT_NE(step.table().find("plain libtorch"), std::string::npos);

  const std::filesystem::path folder = ::testing::TempDir();
  save_report(step.graph(), step.plan(), folder / "libtorch.html", {.time_limit = 0.5});
  save_trace(step.graph(), step.plan(), folder / "libtorch.json");
  for (const char* name : {"libtorch.html", "libtorch.json"}) {
    std::ostringstream text;
    text << std::ifstream(folder / name).rdbuf();
    EXPECT_NE(text.str().find("2.body.3"), std::string::npos) << name;
    std::filesystem::remove(folder / name);
  }
}

}  // namespace
}  // namespace remate::testing
