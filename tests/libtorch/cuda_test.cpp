// The promises on a GPU. `make gpu` loads libtorch's CUDA library, without which these are skipped.
#include <ATen/autocast_mode.h>
#include <gtest/gtest.h>

#include "runs.hpp"

namespace remate::testing {
namespace {

class LibtorchCuda : public ::testing::Test {
 protected:
  void SetUp() override {
    if (!torch::cuda::is_available()) GTEST_SKIP() << "it needs a GPU";
    at::globalContext().setDeterministicAlgorithms(true, false);
  }

  void TearDown() override { at::globalContext().setDeterministicAlgorithms(false, false); }

  static testing::Run on_gpu(const Make& make) { return {.make = make, .device = {at::kCUDA, 0}}; }
};

// The batch is repeated until its activations outweigh cuBLAS's workspaces.
Make enlarged(const Make& make, std::int64_t times) {
  return [=] {
    const Setup setup = make();
    const auto repeat = [&](const torch::Tensor& each) { return torch::cat(Tensors(times, each)); };
    return Setup{setup.model, repeat(setup.x), repeat(setup.y)};
  };
}

TEST_F(LibtorchCuda, BlasWorkspacesAreWithinTheBudget) {
  on_gpu([] { return perceptron(); }).check("min");
}

TEST_F(LibtorchCuda, ResidualNetwork) {
  const testing::Run run = on_gpu(enlarged(residual_network, 64));
  const Outcome smallest = run.check("min");
  EXPECT_TRUE(smallest.repeated.contains("cudnn_batch_norm"));
  EXPECT_LT(smallest.peak_bytes, run.train().peak_bytes / 2);
}

TEST_F(LibtorchCuda, TransformerEncoder) {
  const testing::Run run = on_gpu(enlarged(transformer_encoder, 64));
  const Outcome smallest = run.check("min");
  EXPECT_TRUE(smallest.repeated.contains("native_dropout"));
  EXPECT_LT(smallest.peak_bytes, run.train().peak_bytes / 2);
}

TEST_F(LibtorchCuda, AutocastIsFollowed) {
  testing::Run run = on_gpu(enlarged(transformer_encoder, 64));
  run.change = [](int done, testing::Setup&, optim::Optimizer&) {
    at::autocast::clear_cache();
    at::autocast::set_autocast_enabled(at::kCUDA, done == 1);
  };
  run.check("70%");
}

struct CudnnLstm : nn::Module {
  torch::Tensor forward(const torch::Tensor& x) {
    return std::get<0>(lstm(x.view({8, -1, 64}))).reshape_as(x);
  }

  nn::LSTM lstm = register_module("lstm", nn::LSTM(64, 64));
};

TEST_F(LibtorchCuda, Lstm) {
  on_gpu(enlarged(tower<CudnnLstm>, 16)).check("min");
}

}  // namespace
}  // namespace remate::testing
