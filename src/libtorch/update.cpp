#include "libtorch/update.hpp"

#include <c10/util/ScopeExit.h>
#include <torch/optim/adagrad.h>
#include <torch/optim/adam.h>
#include <torch/optim/adamw.h>
#include <torch/optim/rmsprop.h>
#include <torch/optim/sgd.h>

#include <algorithm>
#include <typeinfo>

#include "remate/libtorch.hpp"

namespace remate::libtorch {
namespace {

namespace optim = torch::optim;

// An optimizer's memory for one weight, in multiples of the weight's size.
struct Footprint {
  Bytes state = 0;
  Bytes workspace = 0;
};

// Measures the footprint by taking two steps with a twin of the optimizer, on one small weight.
template <typename Kind, typename Settings>
std::optional<Footprint> footprint_as(optim::Optimizer& optimizer,
                                      optim::OptimizerParamGroup& group) {
  if (typeid(optimizer) != typeid(Kind)) return std::nullopt;
  at::Tensor weight = at::ones({1024});
  const auto size = static_cast<Bytes>(weight.nbytes());
  std::optional<Kind> twin;
  const auto copies = [&](const std::function<void()>& function) {
    return (measure(function).added_bytes + size / 2) / size;
  };
  // SGD takes over the first gradient as its momentum, so each step gets a new one.
  const auto step = [&] {
    twin->step();
    weight.mutable_grad().reset();
    weight.mutable_grad() = at::ones({1024});
  };
  Bytes later = 0;
  const Bytes whole = copies([&] {
    weight.mutable_grad() = at::ones({1024});
    twin.emplace(Tensors{weight}, static_cast<Settings&>(group.options()));
    step();
    later = copies(step);
  });
  return Footprint{.state = whole - 1 - later, .workspace = later};
}

std::optional<Footprint> footprint_of(optim::Optimizer& optimizer,
                                      optim::OptimizerParamGroup& group) {
  for (const auto attempt :
       {footprint_as<optim::SGD, optim::SGDOptions>, footprint_as<optim::Adam, optim::AdamOptions>,
        footprint_as<optim::AdamW, optim::AdamWOptions>,
        footprint_as<optim::RMSprop, optim::RMSpropOptions>,
        footprint_as<optim::Adagrad, optim::AdagradOptions>}) {
    if (const std::optional<Footprint> found = attempt(optimizer, group)) return found;
  }
  return std::nullopt;
}

// Adds an update of `trained` alone, which works since an optimizer skips weights with no gradient.
void add_step(Trace& trace, optim::Optimizer& optimizer, const std::vector<Trained>& trained,
              Bytes workspace) {
  NodeRecord record{.kind = "update", .phase = Phase::update, .workspace = workspace};
  Tensors weights;
  for (const Trained& each : trained) {
    weights.push_back(each.weight);
    record.inputs.push_back(each.gradient);
    record.writes.push_back(each.value);
  }
  record.inputs.insert(record.inputs.end(), record.writes.begin(), record.writes.end());
  const auto step = [&optimizer, weights](Tensors& gradients, bool) -> Tensors {
    const auto clear = c10::make_scope_exit([&] {
      for (const at::Tensor& weight : weights) weight.mutable_grad().reset();
    });
    for (std::size_t at = 0; at < weights.size(); ++at) weights[at].mutable_grad() = gradients[at];
    optimizer.step();
    return {};
  };
  trace.add_node(std::move(record), {step});
}

}  // namespace

Tensors weights_of(optim::Optimizer& optimizer) {
  Tensors weights;
  for (const optim::OptimizerParamGroup& group : optimizer.param_groups()) {
    weights.insert(weights.end(), group.params().begin(), group.params().end());
  }
  return weights;
}

std::vector<std::int64_t> settings_of(optim::Optimizer& optimizer) {
  std::vector<std::int64_t> flags;
  const auto add = [&](auto... values) { (flags.push_back(values != 0 ? 1 : 0), ...); };
  for (const optim::OptimizerParamGroup& group : optimizer.param_groups()) {
    const optim::OptimizerOptions* any = &group.options();
    if (const auto* sgd = dynamic_cast<const optim::SGDOptions*>(any)) {
      add(sgd->momentum(), sgd->weight_decay(), sgd->nesterov());
    } else if (const auto* adam = dynamic_cast<const optim::AdamOptions*>(any)) {
      add(adam->weight_decay(), adam->amsgrad());
    } else if (const auto* adamw = dynamic_cast<const optim::AdamWOptions*>(any)) {
      add(adamw->weight_decay(), adamw->amsgrad());
    } else if (const auto* rms = dynamic_cast<const optim::RMSpropOptions*>(any)) {
      add(rms->momentum(), rms->weight_decay(), rms->centered());
    } else if (const auto* adagrad = dynamic_cast<const optim::AdagradOptions*>(any)) {
      add(adagrad->weight_decay());
    }
  }
  return flags;
}

void add_update(Trace& trace, optim::Optimizer& optimizer, const std::vector<Trained>& trained,
                std::optional<Bytes> declared_bytes) {
  Bytes state_bytes = 0;
  for (optim::OptimizerParamGroup& group : optimizer.param_groups()) {
    const std::optional<Footprint> footprint = footprint_of(optimizer, group);
    if (!footprint && !declared_bytes) {
      throw UnsupportedError("Remate cannot size the optimizer " +
                             c10::demangle(typeid(optimizer).name()) +
                             ": give its state and temporaries as Options::optimizer_bytes");
    }
    if (!footprint) {
      add_step(trace, optimizer, trained, 0);
      state_bytes = *declared_bytes;
      break;
    }
    for (const at::Tensor& weight : group.params()) {
      const auto is_this = [&](const Trained& each) { return each.weight.is_same(weight); };
      const auto found = std::ranges::find_if(trained, is_this);
      const auto size = static_cast<Bytes>(weight.nbytes());
      const bool has_state = optimizer.state().count(weight.unsafeGetTensorImpl()) > 0;
      if (found != trained.end() || has_state) state_bytes += footprint->state * size;
      if (found != trained.end()) add_step(trace, optimizer, {*found}, footprint->workspace * size);
    }
  }
  trace.add_resident("optimizer state", {.bytes = state_bytes});
}

}  // namespace remate::libtorch
