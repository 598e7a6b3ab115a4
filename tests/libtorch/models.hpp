// Small versions of real networks, each with a batch.
#pragma once

#include <torch/torch.h>

namespace remate::testing {

namespace nn = torch::nn;

inline constexpr std::int64_t classes = 10;

struct Setup {
  nn::Sequential model;
  torch::Tensor x;
  torch::Tensor y;
};

// Each call makes the same weights and batch.
inline Setup seeded(const std::function<Setup()>& make) {
  torch::manual_seed(0);
  return make();
}

inline torch::Tensor labels(std::int64_t count) {
  return torch::randint(classes, {count}, torch::kLong);
}

inline torch::Tensor cross_entropy(const torch::Tensor& output, const torch::Tensor& target) {
  return nn::functional::cross_entropy(output, target);
}

inline torch::Tensor plain_step(nn::Sequential& model, torch::optim::Optimizer& optimizer,
                                const torch::Tensor& x, const torch::Tensor& y) {
  const torch::Tensor loss = cross_entropy(model->forward(x), y);
  loss.backward();
  optimizer.step();
  optimizer.zero_grad();
  return loss.detach();
}

inline nn::Functional layer(std::function<torch::Tensor(torch::Tensor)> function) {
  return nn::Functional(std::move(function));
}

struct Residual : nn::Module {
  static nn::Conv2d convolution() { return nn::Conv2d(nn::Conv2dOptions(16, 16, 3).padding(1)); }
  torch::Tensor forward(const torch::Tensor& x) { return body->forward(x).add_(x).relu_(); }

  nn::Sequential body =
      register_module("body", nn::Sequential(convolution(), nn::BatchNorm2d(16), nn::ReLU(true),
                                             convolution(), nn::BatchNorm2d(16)));
};

inline Setup residual_network() {
  nn::Sequential model(nn::Conv2d(3, 16, 3), nn::MaxPool2d(2));
  for (int block = 0; block < 5; ++block) model->push_back(std::make_shared<Residual>());
  model->extend(*nn::Sequential(nn::AdaptiveAvgPool2d(1), nn::Flatten(), nn::Linear(16, classes)));
  return {model, torch::randn({32, 3, 50, 50}), labels(32)};
}

struct Encoder : nn::Module {
  static nn::TransformerEncoderOptions options() {
    return {nn::TransformerEncoderLayerOptions(64, 4).dim_feedforward(256).dropout(0.15), 4};
  }
  torch::Tensor forward(const torch::Tensor& x) { return layers(x.transpose(0, 1)).mean(0); }

  nn::TransformerEncoder layers = register_module("layers", nn::TransformerEncoder(options()));
};

inline Setup transformer_encoder() {
  return {
      nn::Sequential(nn::Embedding(100, 64), std::make_shared<Encoder>(), nn::Linear(64, classes)),
      torch::randint(100, {16, 64}, torch::kLong), labels(16)};
}

// Its activations, of 512 KiB each, far outweigh its weights.
inline Setup perceptron(const nn::Sequential& middle = {}) {
  nn::Sequential model(nn::Linear(16, 64));
  for (int depth = 0; depth < 8; ++depth) {
    model->extend(*nn::Sequential(nn::Linear(64, 64), nn::Tanh()));
    if (depth == 3) model->extend(*middle);
  }
  model->push_back(nn::Linear(64, classes));
  return {model, torch::randn({2048, 16}), labels(2048)};
}

// Eight blocks of a linear layer and a new module, so that a small budget repeats some of each.
inline Setup tower_of(const std::function<nn::AnyModule()>& make) {
  nn::Sequential model(nn::Linear(16, 64));
  for (int depth = 0; depth < 8; ++depth) {
    model->push_back(nn::Linear(64, 64));
    model->push_back(make());
  }
  model->push_back(nn::Linear(64, classes));
  return {model, torch::randn({1024, 16}), labels(1024)};
}

inline std::function<Setup()> tower_with(
    const std::function<torch::Tensor(torch::Tensor)>& function) {
  return [function] { return tower_of([&] { return nn::AnyModule(layer(function)); }); };
}

template <typename Module>
Setup tower() {
  return tower_of([] { return nn::AnyModule(std::make_shared<Module>()); });
}

}  // namespace remate::testing
