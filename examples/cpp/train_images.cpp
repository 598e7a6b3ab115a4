// Trains a residual network on MNIST-format files twice, plainly and within a budget, and compares.
#include <torch/torch.h>

#include <algorithm>
#include <cstdio>
#include <remate/libtorch.hpp>

#include "idx.hpp"

namespace nn = torch::nn;

constexpr std::int64_t batch_size = 64;
constexpr std::int64_t width = 16;

nn::Sequential convolution(std::int64_t from, std::int64_t to, std::int64_t stride = 1) {
  const auto options = nn::Conv2dOptions(from, to, 3).stride(stride).padding(1).bias(false);
  return nn::Sequential(nn::Conv2d(options), nn::BatchNorm2d(to), nn::ReLU());
}

struct Residual : nn::Module {
  Residual() { body->extend(*convolution(width, width)); }
  torch::Tensor forward(const torch::Tensor& x) { return x + body->forward(x); }

  nn::Sequential body = register_module("body", convolution(width, width));
};

nn::Sequential make_network() {
  torch::manual_seed(0);
  nn::Sequential network = convolution(1, width);
  for (int block = 0; block < 6; ++block) network->push_back(std::make_shared<Residual>());
  network->extend(*convolution(width, 2 * width, 2));
  network->extend(*nn::Sequential(nn::AdaptiveAvgPool2d(7), nn::Flatten(), nn::Dropout(0.2),
                                  nn::Linear(2 * width * 7 * 7, 10)));
  return network;
}

struct Images {
  Images(const std::filesystem::path& folder, const std::string& set)
      : pixels(read_idx(folder / (set + "-images-idx3-ubyte"), 3)),
        labels(read_idx(folder / (set + "-labels-idx1-ubyte"), 1)) {}

  std::pair<torch::Tensor, torch::Tensor> pick(std::int64_t count) const {
    const torch::Tensor rows = torch::randint(labels.size(0), {count}, torch::kLong);
    return {pixels.index({rows}).unsqueeze(1) / 255, labels.index({rows}).to(torch::kLong)};
  }

  torch::Tensor pixels;
  torch::Tensor labels;
};

struct Result {
  double peak_bytes = 0;
  double step_seconds = 0;
  double accuracy = 0;
  std::vector<torch::Tensor> state;
};

// An empty budget is the plain step.
Result train(const Images& training, const Images& test, const std::string& budget, int steps) {
  nn::Sequential model = make_network();
  const nn::CrossEntropyLoss loss;
  torch::optim::Adam optimizer(model->parameters());
  std::function<torch::Tensor(const torch::Tensor&, const torch::Tensor&)> step;
  if (budget.empty()) {
    step = [&, loss = loss](const torch::Tensor& x, const torch::Tensor& y) mutable {
      optimizer.zero_grad();
      const torch::Tensor value = loss(model->forward(x), y);
      value.backward();
      optimizer.step();
      return value.detach();
    };
  } else {
    auto planned = remate::libtorch::compile_step(model, loss, optimizer, {.budget = budget});
    step = [shared = std::make_shared<decltype(planned)>(std::move(planned))](auto& x, auto& y) {
      return (*shared)(x, y);
    };
  }

  std::vector<double> seconds;
  const auto loop = [&] {
    for (int done = 1; done <= steps; ++done) {
      const auto batch = training.pick(batch_size);
      const auto start = std::chrono::steady_clock::now();
      const auto value = step(batch.first, batch.second).item<double>();
      const std::chrono::duration<double> taken = std::chrono::steady_clock::now() - start;
      seconds.push_back(taken.count());
      if (done % 20 == 0) std::printf("  step %3d: loss %.4f\n", done, value);
    }
  };
  Result result{.peak_bytes = static_cast<double>(remate::libtorch::measure(loop).added_bytes)};
  std::sort(seconds.begin(), seconds.end());
  result.step_seconds = seconds.at(seconds.size() / 2);
  result.state = model->parameters();
  for (const torch::Tensor& buffer : model->buffers()) result.state.push_back(buffer);
  for (const torch::Tensor& each : result.state) result.peak_bytes += each.nbytes();

  model->eval();
  const torch::NoGradGuard no_gradients;
  const auto [x, y] = test.pick(500);
  result.accuracy = model->forward(x).argmax(1).eq(y).to(torch::kFloat).mean().item<double>();
  return result;
}

void print_row(const char* name, const Result& result) {
  std::printf("%-10s%11.1f MiB%9.0f ms%15.1f%%\n", name, result.peak_bytes / (1 << 20),
              result.step_seconds * 1e3, result.accuracy * 100);
}

int main(int count, char** arguments) try {
  const int steps = count > 3 ? std::atoi(arguments[3]) : 60;
  if (count < 2 || count > 4 || steps < 1) {
    std::fputs("usage: train_images FOLDER [BUDGET [STEPS]]\n", stderr);
    return 2;
  }
  const Images training(arguments[1], "train");
  const Images test(arguments[1], "t10k");
  const Result budgeted = train(training, test, count > 2 ? arguments[2] : "40%", steps);
  std::puts("Plain libtorch");
  const Result plain = train(training, test, "", steps);

  std::printf("\n%25s%12s%16s\n", "measured peak", "step time", "test accuracy");
  print_row("plain", plain);
  print_row("budgeted", budgeted);
  const bool identical = std::equal(plain.state.begin(), plain.state.end(), budgeted.state.begin(),
                                    [](auto& left, auto& right) { return left.equal(right); });
  std::printf("\nweights %s\n", identical ? "identical, bit for bit" : "DIFFER");
  return identical ? 0 : 1;
} catch (const std::exception& error) {
  std::fprintf(stderr, "error: %s\n", error.what());
  return 2;
}
