// ATen's ops whose schemas do not tell the whole story.
#include <ATen/CPUGeneratorImpl.h>
#include <c10/core/impl/FakeGuardImpl.h>
#include <c10/util/ScopeExit.h>
#include <gtest/gtest.h>
#include <torch/library.h>

#include "libtorch/call.hpp"
#include "libtorch/layout.hpp"
#include "runs.hpp"

namespace remate::testing {
namespace {

using torch::Tensor;

std::set<std::string> repeated_with(const std::function<Tensor(Tensor)>& function) {
  return Run{tower_with(function)}.check("min").repeated;
}

TEST(LibtorchAten, RreluRepeatsWithTheNoiseThatItSaved) {
  EXPECT_TRUE(repeated_with([](const Tensor& x) {
                return torch::rrelu(x, 0.1, 0.4, true);
              }).contains("rrelu_with_noise"));
  EXPECT_TRUE(repeated_with([](Tensor x) {
                return torch::rrelu_(x, 0.1, 0.4, true);
              }).contains("rrelu_with_noise_"));
}

struct Recurrent : nn::Module {
  Tensor forward(const Tensor& x) {
    const Tensor steps = x.view({8, -1, 64});
    const Tensor fixed = [&] {
      const torch::NoGradGuard no_grad;  // so its workspace is undefined
      return std::get<0>(lstm(steps));
    }();
    return (std::get<0>(lstm(steps)) + fixed).view_as(x);
  }

  nn::LSTM lstm = register_module("lstm", nn::LSTM(64, 64));
};

// Its two biases get one tensor as their gradient, which SGD would take over as both momenta.
TEST(LibtorchAten, LstmOnTheCpu) {
  const testing::Run run{tower<Recurrent>,
                         optimizer_with<optim::SGD>(optim::SGDOptions(0.1).momentum(0.9))};
  const Outcome outcome = run.check("min");
  EXPECT_EQ(outcome.repeated.contains("mkldnn_rnn_layer"), at::hasMKLDNN());
}

TEST(LibtorchAten, AStepCalledWithoutGradModeStillTrainsAnLstm) {
  testing::Setup plain = seeded(tower<Recurrent>);
  optim::SGD plain_optimizer(plain.model->parameters(), 0.1);
  plain_step(plain.model, plain_optimizer, plain.x, plain.y);
  testing::Setup setup = seeded(tower<Recurrent>);
  optim::SGD optimizer(setup.model->parameters(), 0.1);
  const torch::NoGradGuard no_grad;
  compile_step(setup.model, cross_entropy, optimizer, {.budget = "80%", .verbose = 0})(setup.x,
                                                                                       setup.y);
  expect_equal(state_of(setup.model), state_of(plain.model));
}

TEST(LibtorchAten, OpsThatCheckTheirValues) {
  const std::set<std::string> repeated = repeated_with([](const Tensor& x) {
    const Tensor chance = x.detach().sigmoid();
    const Tensor counts = torch::poisson(chance + 1);
    const Tensor columns = torch::multinomial(chance, 4);
    const Tensor picked =
        x.gather(1, columns).sum(1, true) / (columns.sum(1, true) % (columns[0][0] + 1) + 1);
    const Tensor rows = x.index({torch::randperm(x.size(0))});
    return (rows * counts * torch::bernoulli(chance) + picked).tanh();
  });
  for (const char* kind : {"poisson", "bernoulli", "index"})
    EXPECT_TRUE(repeated.contains(kind)) << kind;
  EXPECT_FALSE(repeated.contains("multinomial"));
}

// Stands in for a device on which a failed check cannot be tried again.
TEST(LibtorchAten, MultinomialNeverSeesAnInvalidStandIn) {
  static int invalid_calls = 0;
  torch::Library library(torch::Library::IMPL, "aten", c10::DispatchKey::CPU, __FILE__, __LINE__);
  // The dispatcher fixes the kernel's signature.
  library.impl("multinomial",  // NOLINTNEXTLINE(performance-unnecessary-value-param)
               [](const Tensor& chances, c10::SymInt, bool, std::optional<at::Generator>) {
                 invalid_calls += chances.sum(-1).gt(0).all().item<bool>() ? 0 : 1;
                 return chances.argmax(-1, true);
               });
  struct Sampler : nn::Module {
    Tensor forward(const Tensor& x) {
      chances.copy_(x.detach().sigmoid().mean(0));
      return x.tanh() * x.gather(1, torch::multinomial(x.detach().sigmoid(), 1)) +
             x.index_select(1, torch::multinomial(chances, 1));
    }
    Tensor chances = register_buffer("chances", torch::zeros({64}));
  };
  testing::Run{tower<Sampler>}.check("min");
  EXPECT_EQ(invalid_calls, 0);
}

TEST(LibtorchAten, AnOpThatDecidesRunsOnce) {
  const std::set<std::string> repeated = repeated_with([](const Tensor& x) {
    const auto [values, columns] = x.topk(2, 1);
    return (x + values.sum(1, true) + x.gather(1, x.argmax(1, true))).tanh();
  });
  EXPECT_TRUE(repeated.contains("gather"));
  EXPECT_FALSE(repeated.contains("topk") || repeated.contains("argmax"));
}

// PyTorch for Python registers such a fallback.
TEST(LibtorchAten, AFallbackForFakeTensorsIsNoObstacle) {
  torch::Library library(torch::Library::IMPL, "_", c10::DispatchKey::Fake, __FILE__, __LINE__);
  library.fallback(torch::CppFunction::makeFallthrough());
  EXPECT_TRUE(repeated_with([](const Tensor& x) { return x.tanh(); }).contains("tanh"));
}

// Their gradients have both a kernel for the CPU and a decomposition, which rounds differently.
TEST(LibtorchAten, AnOpKeepsItsRealDevicesKernel) {
  EXPECT_TRUE(repeated_with([](const Tensor& x) { return silu(mish(x)); }).contains("mish"));
}

TEST(LibtorchAten, ForeachOps) {
  const std::set<std::string> repeated = repeated_with([](const Tensor& x) {
    Tensors halves = torch::_foreach_mul(x.chunk(2, 1), std::vector<at::Scalar>{0.5, 2.0});
    torch::_foreach_add_(halves, 0.25);
    torch::_foreach_sub_(halves, torch::_foreach_sin(x.chunk(2, 1)));
    return torch::cat(torch::_foreach_tanh(halves), 1);
  });
  for (const char* kind : {"_foreach_mul", "_foreach_add_", "_foreach_sub_"}) {
    EXPECT_TRUE(repeated.contains(kind)) << kind;
  }
}

TEST(LibtorchAten, AGeneratorThatIsPassedIsRewound) {
  at::Generator own = at::detail::createCPUGenerator();
  const Make make =
      tower_with([&](const Tensor& x) { return x.tanh() * torch::rand(x.sizes(), own); });
  const Outcome outcome = testing::Run{[&] {
                            own.set_current_seed(7);
                            return make();
                          }}.check("min");
  EXPECT_TRUE(outcome.repeated.contains("rand"));
}

// Like cuDNN's kernel, it draws from the dropout state and advances it behind its schema.
void drop_from_state(const c10::OperatorHandle& op, torch::jit::Stack* stack) {
  const torch::jit::Stack given = torch::jit::pop(*stack, op.schema().arguments().size());
  const Tensor output = given.front().toTensor().mul(given.back().toTensor().add_(1)).sin();
  torch::jit::push(*stack, output, Tensor(), Tensor(), Tensor(), Tensor());
}

TEST(LibtorchAten, CudnnDropoutRunsOnceAndProbesLeaveItsStateAlone) {
  torch::Library library(torch::Library::IMPL, "aten", c10::DispatchKey::CPU, __FILE__, __LINE__);
  library.impl("_cudnn_rnn", torch::CppFunction::makeFromBoxedFunction<&drop_from_state>());
  struct Dropping : nn::Module {
    Tensor forward(const Tensor& x) {
      const Tensor input = x.detach();
      return x.tanh() * std::get<0>(torch::_cudnn_rnn(input, {}, 0, {}, input, {}, 0, 64, 0, 2,
                                                      false, 0.5, true, false, {}, state));
    }
    Tensor state = register_buffer("state", torch::zeros({1}));
  };
  EXPECT_FALSE(testing::Run{tower<Dropping>}.check("min").repeated.contains("_cudnn_rnn"));
}

TEST(LibtorchAten, ARandomOpRewindsTheDeviceThatItDrawsOn) {
  using Devices = std::vector<at::Device>;
  c10::impl::FakeGuardImpl<at::kCUDA> fake;
  auto& registered = c10::impl::device_guard_impl_registry[static_cast<int>(at::kCUDA)];
  const auto restore =
      c10::make_scope_exit([&, before = registered.exchange(&fake)] { registered = before; });
  const auto devices_of = [&](const char* name, torch::jit::Stack stack) {
    Tensors inputs;
    fake.setDevice({at::kCUDA, 2});
    const libtorch::Call call(c10::Dispatcher::singleton().findSchemaOrThrow(name, ""), stack,
                              inputs);
    fake.setDevice({at::kCUDA, 0});
    return call.devices(inputs, {at::kCUDA, 0});
  };
  const auto randn_on = [&](const c10::IValue& device) {
    return devices_of("aten::randn", {std::vector<std::int64_t>{4}, {}, {}, device, {}});
  };
  EXPECT_EQ(randn_on({}), Devices{at::kCPU});
  EXPECT_EQ(randn_on(at::Device(at::kCUDA)), (Devices{at::kCPU, {at::kCUDA, 2}}));
  EXPECT_EQ(randn_on(at::Device(at::kCUDA, 1)), (Devices{at::kCPU, {at::kCUDA, 1}}));
  const Tensor rates =
      libtorch::Layout{.shape = {4}, .strides = {1}, .device = {at::kCUDA, 3}}.ghost(16);
  EXPECT_EQ(devices_of("aten::poisson", {rates, {}}), (Devices{at::kCPU, {at::kCUDA, 3}}));
}

}  // namespace
}  // namespace remate::testing
