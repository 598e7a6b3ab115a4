// The user's own kernels: right, or refused by name.
#include <ATen/CPUGeneratorImpl.h>
#include <gtest/gtest.h>
#include <torch/library.h>

#include <random>

#include "runs.hpp"

namespace remate::testing {
namespace {

using torch::Tensor;
using torch::autograd::AutogradContext;

void halve(const Tensor& x) {
  auto* values = x.data_ptr<float>();
  std::transform(values, values + x.numel(), values, [](float value) { return value / 2; });
}

// No schema here declares a write or a draw.
TORCH_LIBRARY(custom, library) {
  const auto define = [&](const std::string& name, const std::string& signature, auto kernel) {
    library.def((name + signature).c_str());
    library.impl(name.c_str(), c10::DispatchKey::CPU, kernel);
  };
  const std::string unary = "(Tensor x) -> Tensor";
  define("halve", "(Tensor x) -> ()", [](const Tensor& x) { halve(x); });
  define("mask", unary, [](const Tensor& x) { return torch::rand_like(x).gt(0.2).to(x.dtype()); });
  define("late_mask", unary, [](const Tensor& x) {
    return x.min().item<float>() < 0 ? torch::rand_like(x) : torch::ones_like(x);
  });
  define("own_mask", unary, [](const Tensor& x) {
    static std::mt19937 engine(std::random_device{}());
    return x * std::uniform_real_distribution<double>()(engine);
  });
  define("scale", "(Tensor x, Tensor factor) -> Tensor",
         [](const Tensor& x, const Tensor& factor) { return x * *factor.const_data_ptr<float>(); });
  define("count", "(Tensor x, Tensor calls) -> Tensor",
         [](const Tensor& x, const Tensor& calls) { return x / ++*calls.data_ptr<float>(); });
  define("late_write", unary, [](const Tensor& x) {
    if (x.min().item<float>() < 0) halve(x);
    return x.clone();
  });
  define("positives", unary, [](const Tensor& x) { return x.masked_select(x > 0); });
  define("ones_like", unary, [](const Tensor& x) { return x.cos(); });
}

Tensor call_op(const std::string& name, const Tensors& inputs) {
  torch::jit::Stack stack;
  for (const Tensor& input : inputs) stack.emplace_back(input.detach());
  c10::Dispatcher::singleton().findSchemaOrThrow(("custom::" + name).c_str(), "").callBoxed(stack);
  return stack.empty() ? Tensor() : stack.front().toTensor();
}

Make tower_times(const std::string& name) {
  return tower_with([name](const Tensor& x) { return x.tanh() * call_op(name, {x}); });
}

// It scales its input where it lies, and marks nothing as dirty.
template <bool AsOp>
struct Halve : torch::autograd::Function<Halve<AsOp>> {
  static Tensor forward(AutogradContext*, const Tensor& x) {
    if (AsOp) {
      call_op("halve", {x});
    } else {
      halve(x);
    }
    return x;
  }
  static Tensors backward(AutogradContext*, const Tensors& gradients) { return {gradients[0] / 2}; }
};

TEST(LibtorchCustom, AFunctionThatUsesADataPointerIsToldToRegisterAnOpAndThatWorks) {
  expect_refusal<c10::Error>(tower_with([](const Tensor& x) { return Halve<false>::apply(x); }),
                             "TORCH_LIBRARY");
  const Make as_op = tower_with([](const Tensor& x) {
    const Tensor before = x.detach().sin();
    return Halve<true>::apply(x).tanh() * before;
  });
  EXPECT_TRUE(testing::Run{as_op}.check("min").repeated.contains("halve"));
}

template <Tensor (*Forward)(const Tensor& x, const Tensor& weight, const Tensor& buffer)>
struct Holder : nn::Module {
  Tensor forward(const Tensor& x) { return Forward(x, weight, buffer); }

  Tensor weight = register_parameter("weight", torch::ones({1}));
  Tensor buffer = register_buffer("buffer", torch::ones({1}));
};

Tensor reads_weight(const Tensor& x, const Tensor& weight, const Tensor&) {
  return x * weight + *weight.const_data_ptr<float>();
}

Tensor writes_buffer(const Tensor& x, const Tensor&, const Tensor& buffer) {
  halve(buffer);
  return x * buffer;
}

TEST(LibtorchCustom, TheDataPointerOfAWeightOrABufferIsRefusedToo) {
  expect_refusal<c10::Error>(tower<Holder<reads_weight>>, "data_ptr()");
  expect_refusal<c10::Error>(tower<Holder<writes_buffer>>, "data_ptr()");
}

Tensor scales_by_weight(const Tensor& x, const Tensor& weight, const Tensor&) {
  return x.tanh() * weight * call_op("scale", {x, weight});
}

Tensor counts_in_buffer(const Tensor& x, const Tensor&, const Tensor& buffer) {
  return x.tanh() * call_op("count", {x, buffer});
}

TEST(LibtorchCustom, AnOpRepeatsIfItOnlyReadsAWeightAndRunsOnceIfItWritesABuffer) {
  EXPECT_TRUE(
      testing::Run{tower<Holder<scales_by_weight>>}.check("min").repeated.contains("scale"));
  EXPECT_FALSE(
      testing::Run{tower<Holder<counts_in_buffer>>}.check("min").repeated.contains("count"));
}

TEST(LibtorchCustom, AnOpThatDrawsWithoutTheTagRepeatsItsDraw) {
  for (const char* name : {"mask", "late_mask"}) {
    EXPECT_TRUE(testing::Run{tower_times(name)}.check("min").repeated.contains(name)) << name;
  }
}

TEST(LibtorchCustom, AnOpWithTheNameOfOneOfAtensGetsNoneOfItsRules) {
  testing::Run{tower_times("ones_like")}.check("min");
}

TEST(LibtorchCustom, WhatAPlanCannotRepeatIsRefusedByName) {
  expect_refusal(tower_times("own_mask"), "custom::own_mask gave two results");
  expect_refusal(tower_times("late_write"), "custom::late_write writes to an input");
  expect_refusal(tower_with([](const Tensor& x) { return x * call_op("positives", {x}).mean(); }),
                 "custom::positives returns a size");
}

TEST(LibtorchCustom, SeedingInsideTheStepIsRefused) {
  expect_refusal(tower_with([](const Tensor& x) {
                   torch::manual_seed(5);
                   return torch::dropout(x, 0.5, true);
                 }),
                 "moved outside any op");
}

TEST(LibtorchCustom, MemoryThatNoTensorOwnsIsRefusedUnlessItIsABuffer) {
  expect_refusal(tower_with([](const Tensor& x) {
                   std::vector<float> scales(64, 0.5);
                   return x * torch::from_blob(scales.data(), {64}).clone();
                 }),
                 "from_blob()");
  struct Scaled : nn::Module {
    Tensor forward(const Tensor& x) { return (x * scales).tanh(); }
    std::vector<float> memory = std::vector<float>(64, 0.5);
    Tensor scales = register_buffer("scales", torch::from_blob(memory.data(), {64}));
  };
  // The results refer to the model's memory, so the models must outlive them.
  std::vector<testing::Setup> setups;
  testing::Run{[&] { return setups.emplace_back(tower<Scaled>()); }}.check("min");
}

}  // namespace
}  // namespace remate::testing
