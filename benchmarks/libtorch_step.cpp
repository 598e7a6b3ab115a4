// Times plain libtorch against a planned step that recomputes nothing. The two take turns.
#include <torch/torch.h>

#include <algorithm>
#include <chrono>
#include <cstdio>

#include "../tests/libtorch/models.hpp"
#include "remate/libtorch.hpp"

namespace {

using namespace remate::testing;

Setup small_perceptron() {
  return {nn::Sequential(nn::Linear(784, 100), nn::ReLU(), nn::Linear(100, 100), nn::ReLU(),
                         nn::Linear(100, classes)),
          torch::randn({500, 784}), labels(500)};
}

double seconds_of(int steps, const std::function<void()>& step) {
  const auto start = std::chrono::steady_clock::now();
  for (int done = 0; done < steps; ++done) step();
  return std::chrono::duration<double>(std::chrono::steady_clock::now() - start).count() / steps;
}

void compare(const char* name, Setup (*make)(), int steps) {
  constexpr int rounds = 41;
  const auto options = torch::optim::SGDOptions(1e-3).momentum(0.9);
  Setup plain = seeded(make);
  Setup ours = seeded(make);
  torch::optim::SGD plain_optimizer(plain.model->parameters(), options);
  torch::optim::SGD optimizer(ours.model->parameters(), options);
  auto step = remate::libtorch::compile_step(ours.model, cross_entropy, optimizer,
                                             {.budget = "8GiB", .verbose = 0});
  std::vector<double> times;
  std::vector<double> ratios;
  for (int round = -2; round < rounds; ++round) {
    const double theirs =
        seconds_of(steps, [&] { plain_step(plain.model, plain_optimizer, plain.x, plain.y); });
    const double ratio = seconds_of(steps, [&] { step(ours.x, ours.y); }) / theirs;
    if (round < 0) continue;
    times.push_back(theirs);
    ratios.push_back(ratio);
  }
  std::sort(times.begin(), times.end());
  std::sort(ratios.begin(), ratios.end());
  std::printf("| %s | %.2f ms | %.2f | %.2f to %.2f |\n", name, times[rounds / 2] * 1e3,
              ratios[rounds / 2], ratios[rounds / 4], ratios[3 * rounds / 4]);
}

}  // namespace

int main() try {
  std::puts("| network | plain step | Remate / plain | quartiles |\n|---|---|---|---|");
  compare("784-100-100-10, batch 500", small_perceptron, 25);
  compare("residual network", residual_network, 2);
  compare("transformer encoder", transformer_encoder, 2);
} catch (const std::exception& error) {
  std::fprintf(stderr, "error: %s\n", error.what());
  return 1;
}
