// A step follows whatever its forward reads, with no word from the caller.
#include "runs.hpp"

namespace remate::testing {
namespace {

struct Warming : nn::Module {
  torch::Tensor forward(const torch::Tensor& x) { return (x * (1 + 0.1 * ++calls)).tanh(); }
  int calls = 0;
};

struct Switching : nn::Module {
  torch::Tensor forward(const torch::Tensor& x) { return ++calls % 2 == 0 ? x.tanh() : x.sin(); }
  int calls = 0;
};

struct Reversal : torch::autograd::Function<Reversal> {
  static torch::Tensor forward(torch::autograd::AutogradContext* context, const torch::Tensor& x,
                               double strength) {
    context->saved_data["strength"] = strength;
    return x.clone();
  }
  static Tensors backward(torch::autograd::AutogradContext* context, const Tensors& gradients) {
    return {gradients[0] * -context->saved_data["strength"].toDouble(), {}};
  }
};

// Its forward makes the same calls each time.
struct Reversing : nn::Module {
  torch::Tensor forward(const torch::Tensor& x) { return Reversal::apply(x.tanh(), 0.5 * ++calls); }
  int calls = 0;
};

struct Caching : nn::Module {
  torch::Tensor forward(const torch::Tensor& x) {
    if (!ramp.defined()) ramp = torch::linspace(0, 1, 64);
    return (x * ramp).tanh();
  }
  torch::Tensor ramp;
};

struct Averaging : nn::Module {
  torch::Tensor forward(const torch::Tensor& x) {
    mean = 0.5 * (mean + x.detach().mean(0));
    return (x - mean).tanh();
  }
  torch::Tensor mean = torch::zeros({64});
};

struct Totalling : nn::Module {
  torch::Tensor forward(const torch::Tensor& x) {
    return (x + total.add_(x.detach().mean())).tanh();
  }
  torch::Tensor total = torch::zeros({});
};

TEST(LibtorchChanges, ANumberThatIsReplacedByAnEqualOne) {
  testing::Run run{[] { return perceptron(nn::Sequential(std::make_shared<Totalling>())); }};
  run.change = [](int done, testing::Setup& setup, optim::Optimizer&) {
    if (done == 1) setup.model->at<Totalling>(9).total = torch::zeros({});
  };
  run.check("60%");
}

TEST(LibtorchChanges, ADropoutRate) {
  testing::Run run{[] { return perceptron(nn::Sequential(nn::Dropout(0.1))); }};
  run.change = [](int done, testing::Setup& setup, optim::Optimizer&) {
    setup.model->at<nn::DropoutImpl>(9).options.p(done == 1 ? 0.4 : 0.1);
  };
  run.check("50%");
}

TEST(LibtorchChanges, ANumberThatForwardItselfChanges) {
  testing::Run{tower<Warming>}.check("60%");
}

TEST(LibtorchChanges, ABranch) {
  testing::Run{tower<Switching>}.check("60%");
}

TEST(LibtorchChanges, ANumberThatOnlyBackwardReads) {
  testing::Run{tower<Reversing>}.check("70%");
}

TEST(LibtorchChanges, ATensorThatForwardKeepsGetsItsValues) {
  testing::Run{tower<Caching>}.check("60%");
  testing::Run{tower<Averaging>}.check("60%");
}

}  // namespace
}  // namespace remate::testing
