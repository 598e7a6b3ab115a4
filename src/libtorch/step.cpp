// Captures, plans and runs the step. Forward is captured on every call, since it may read anything,
// and the rest only if no earlier step has made the same calls.
#include <ATen/Context.h>
#include <ATen/autocast_mode.h>
#include <c10/core/AutogradState.h>
#include <c10/util/ScopeExit.h>
#include <torch/csrc/autograd/autograd.h>
#include <torch/csrc/autograd/function.h>
#include <torch/csrc/autograd/variable.h>

#include <iostream>
#include <list>
#include <unordered_set>

#include "libtorch/pointers.hpp"
#include "libtorch/random_state.hpp"
#include "libtorch/recorder.hpp"
#include "libtorch/replay.hpp"
#include "libtorch/update.hpp"
#include "remate/libtorch.hpp"
#include "report/table.hpp"
#include "runtime/heap.hpp"
#include "runtime/host_memory.hpp"
#include "runtime/step_planner.hpp"

namespace remate::libtorch {
namespace {

constexpr const char* baseline = "plain libtorch";
constexpr Bytes bookkeeping_bytes = 16 << 10;   // a generator's state, and the optimizer's scalars
constexpr Bytes cuda_library_bytes = 68 << 20;  // cuBLAS's workspace

constexpr std::size_t most_variants = 32;

using Numbers = std::vector<std::int64_t>;

void describe(const at::Tensor& tensor, Numbers& numbers) {
  numbers.insert(numbers.end(), {tensor.dim(), static_cast<int>(tensor.scalar_type()),
                                 static_cast<int>(tensor.device().type()), tensor.requires_grad()});
  numbers.insert(numbers.end(), tensor.sizes().begin(), tensor.sizes().end());
  numbers.insert(numbers.end(), tensor.strides().begin(), tensor.strides().end());
}

void describe_weight(const at::Tensor& weight, Numbers& numbers) {
  if (!weight.defined()) return;
  numbers.push_back(reinterpret_cast<std::intptr_t>(weight.unsafeGetTensorImpl()));
  numbers.push_back(reinterpret_cast<std::intptr_t>(weight.storage().unsafeGetStorageImpl()));
  numbers.push_back(weight.requires_grad() ? 1 : 0);
}

void check_batch(const Tensors& batch) {
  for (const at::Tensor& tensor : batch) {
    if (!tensor.defined()) throw InputError("a tensor of the batch is undefined");
    if (tensor.layout() != at::kStrided) Layout::of(tensor);  // throws, with the reason
    if (tensor.requires_grad()) {
      throw UnsupportedError(
          "a tensor of the batch needs a gradient: detach it, or move the code "
          "that makes it into the model");
    }
  }
}

// Whether backward runs code of the user's, which may read what forward does not.
bool has_users_backward(const at::Tensor& loss) {
  std::vector<torch::autograd::Node*> waiting{loss.grad_fn().get()};
  std::unordered_set<const torch::autograd::Node*> seen{nullptr};
  while (!waiting.empty()) {
    torch::autograd::Node* const node = waiting.back();
    waiting.pop_back();
    if (!seen.insert(node).second) continue;
    const std::string_view type = typeid(*node).name();
    const bool is_own = type.starts_with("N5torch8autograd") && type.find("CppNode") == type.npos;
    const bool has_hooks = !node->tensor_pre_hooks().empty() || !node->pre_hooks().empty() ||
                           !node->post_hooks().empty();
    if (!is_own || has_hooks) return true;
    for (const auto& edge : node->next_edges()) waiting.push_back(edge.function.get());
  }
  return false;
}

}  // namespace

class AnyStep::State {
 public:
  // One captured and planned form of the step. It serves each later call with the same key.
  struct Variant {
    Numbers key;
    std::vector<ValueId> escaped;  // values that the step's own code keeps, such as a cached mask
    Graph graph;
    Plan plan;
    Replay replay;
  };

  struct Captured {
    Trace trace;
    Numbers key;
    std::map<ValueId, c10::Storage> ghosts;  // the ghosts that the step's own code has kept
    ValueId loss = 0;
    bool is_known = false;  // a variant has this key, so the capture stopped early
  };

  State(std::shared_ptr<torch::nn::Module> model, Loss loss, torch::optim::Optimizer& optimizer,
        const Options& options)
      : model_(std::move(model)),
        loss_(std::move(loss)),
        optimizer_(optimizer),
        options_(options),
        planner_(parse_budget(options.budget)) {}

  at::Tensor train(const Tensors& batch) {
    check_batch(batch);
    const Tensors weights = weights_of(optimizer_);
    for (const at::Tensor& weight : weights) weight.mutable_grad().reset();
    const at::Device device = weights.empty() ? at::kCPU : weights.front().device();
    if (!device.is_cpu() && !device.is_cuda()) {
      throw UnsupportedError("Remate plans for the CPU or for one CUDA device, not for " +
                             device.str());
    }
    stop_cudnn_trials(device);
    Captured captured = capture_without_draws(batch, weights, device);
    if (captured.is_known) {
      variants_.splice(variants_.begin(), variants_, find(captured.key));
    } else {
      variants_.push_front(make_variant(captured, weights, device));
      if (variants_.size() > most_variants) variants_.pop_back();
    }
    const Variant& variant = variants_.front();
    variants_.remove_if(
        [&](const Variant& each) { return &each != &variant && each.replay.is_stale(); });
    if (device.is_cpu()) begin_heap_watch(variant.plan);
    const Tensors results = variant.replay(batch);
    for (std::size_t at = 0; at < variant.escaped.size(); ++at) {
      const auto ghost = captured.ghosts.find(variant.escaped[at]);
      if (ghost != captured.ghosts.end()) fill(ghost->second, results[1 + at]);
    }
    return results.front();
  }

  const Variant& latest() const {
    if (variants_.empty()) throw InputError("the step has no plan before its first call");
    return variants_.front();
  }

  void forget() { variants_.clear(); }

 private:
  std::list<Variant>::iterator find(const Numbers& key) {
    return std::ranges::find(variants_, key, &Variant::key);
  }

  void stop_cudnn_trials(at::Device device) const {
    if (!device.is_cuda() || !at::globalContext().benchmarkCuDNN()) return;
    at::globalContext().setBenchmarkCuDNN(false);
    if (options_.verbose > 0) {
      std::cout
          << "Remate: cuDNN's benchmark is now off, since its trials take all the free memory."
          << std::endl;
    }
  }

  // All that a capture depends on and that can be seen from outside.
  Numbers situation(const Tensors& batch, const Tensors& weights) {
    Numbers numbers = settings_of(optimizer_);
    for (const at::Tensor& tensor : batch) describe(tensor, numbers);
    for (const at::Tensor& weight : weights) describe_weight(weight, numbers);
    for (const auto& module : model_->modules()) {
      numbers.push_back(module->is_training() ? 1 : 0);
      for (const at::Tensor& weight : module->parameters(false)) describe_weight(weight, numbers);
      for (const at::Tensor& buffer : module->buffers(false)) describe_weight(buffer, numbers);
    }
    for (const at::DeviceType type : {at::kCPU, at::kCUDA}) {
      const bool casts = at::autocast::is_autocast_enabled(type);
      numbers.push_back(casts ? static_cast<int>(at::autocast::get_autocast_dtype(type)) : -1);
    }
    numbers.push_back(at::get_num_threads());
    return numbers;
  }

  void capture(Captured& captured, const Tensors& batch, const Tensors& weights,
               at::Device device) {
    Trace& trace = captured.trace;
    Recorder recorder(trace, prober_, device);
    Tensors ghosts;
    for (const at::Tensor& tensor : batch) ghosts.push_back(recorder.add_batch(tensor));
    for (const auto& named : model_->named_parameters()) recorder.add_weight(named.key(), *named);
    for (const auto& named : model_->named_buffers()) recorder.add_weight(named.key(), *named);
    Tensors wanted;
    for (const at::Tensor& weight : weights) {
      recorder.add_weight("weight", weight);
      if (!weight.requires_grad()) continue;
      if (!torch::autograd::impl::hooks(weight).empty()) {
        throw UnsupportedError("compile_step cannot run a weight's gradient hooks");
      }
      wanted.push_back(weight);
    }

    // The recorder belongs to this thread, and autocast's cache must not keep ghosts.
    c10::AutogradState& autograd = c10::AutogradState::get_tls_state();
    const auto restore = c10::make_scope_exit([&autograd, before = autograd] {
      autograd = before;
      at::autocast::clear_cache();
    });
    autograd.set_multithreading_enabled(false);
    autograd.set_grad_mode(true);
    at::autocast::clear_cache();

    at::Tensor loss;
    recorder.record(Phase::forward, [&] { loss = loss_(ghosts); });
    if (!loss.defined() || loss.numel() != 1) throw InputError("the loss must have one element");
    captured.loss = recorder.value_of(loss);
    captured.key = situation(batch, weights);
    const auto is_known = [&] {
      captured.key.insert(captured.key.end(), {recorder.signature(), captured.loss});
      captured.is_known = find(captured.key) != variants_.end();
      if (captured.is_known) captured.ghosts = recorder.living_ghosts();
      return captured.is_known;
    };
    const bool may_differ_later = has_users_backward(loss);
    if (!may_differ_later && is_known()) return;
    Tensors gradients;
    recorder.record(Phase::backward, [&] {
      const c10::impl::ExcludeDispatchKeyGuard no_casts(c10::autocast_dispatch_keyset);
      if (!loss.requires_grad() || wanted.empty()) return;
      gradients = torch::autograd::grad({loss}, wanted, {}, false, false, true);
    });
    if (may_differ_later && is_known()) return;
    std::vector<Trained> trained;
    for (std::size_t at = 0; at < gradients.size(); ++at) {
      if (!gradients[at].defined()) continue;
      const ValueId gradient = recorder.own_gradient(gradients[at], wanted[at]);
      trained.push_back({wanted[at], recorder.value_of(wanted[at]), gradient});
    }
    if (trained.empty()) throw InputError("the loss depends on none of the optimizer's parameters");
    add_update(trace, optimizer_, trained, options_.optimizer_bytes);
    loss.reset();
    gradients.clear();
    at::autocast::clear_cache();
    captured.ghosts = recorder.living_ghosts();
  }

  // Refuses a step that seeds or draws outside any op, which a replay would not repeat. It tries
  // twice, since a data loader's thread also moves the generator until its queue is full.
  Captured capture_without_draws(const Tensors& batch, const Tensors& weights, at::Device device) {
    at::Context& context = at::globalContext();
    const RandomState before(
        {context.defaultGenerator(at::kCPU), context.defaultGenerator(device)});
    for (int tries = 0; tries < 2; ++tries) {
      Captured captured{{GraphBuilder(device.is_cuda() ? Rounding::cuda : Rounding::none)}};
      capture(captured, batch, weights, device);
      if (captured.is_known || before.is_current()) return captured;
      before.restore();
    }
    throw UnsupportedError(
        "the random generator moved outside any op while Remate captured the step, and a plan "
        "would not repeat that: seed before the step, draw with ops such as torch::randint, and "
        "let no other thread draw during the first step");
  }

  Variant make_variant(Captured& recorded, const Tensors& weights, at::Device device) {
    Trace& trace = recorded.trace;
    std::vector<ValueId> results{recorded.loss};
    for (const auto& [value, storage] : recorded.ghosts) results.push_back(value);
    trace.add_resident("bookkeeping",
                       {.bytes = bookkeeping_bytes + (device.is_cuda() ? cuda_library_bytes : 0)});
    Capture captured = trace.builder.build(model_->name(), results);

    Bytes own_bytes = 0;
    for (const at::Tensor& weight : weights) own_bytes += static_cast<Bytes>(weight.nbytes());
    const auto usable_bytes = [&] {
      if (device.is_cuda())
        throw InputError("on a GPU, give the budget as a size instead of 'auto'");
      trim_heap();  // what probing left behind is free
      return free_host_bytes() + own_bytes;
    };
    const PlanOptions planning{.time_limit = options_.time_limit, .seed = options_.seed};
    Plan plan = planner_.plan(captured.graph, usable_bytes, planning);
    if (device.is_cpu()) fit_heap_to(plan.peak_bytes - own_bytes);
    if (options_.verbose > 1 || (options_.verbose > 0 && plan.plain_peak_bytes > largest_shown_)) {
      std::cout << plan_table(plan, baseline) << std::endl;
    }
    largest_shown_ = std::max(largest_shown_, plan.plain_peak_bytes);
    Replay replay(lower(captured, plan.steps), std::move(trace));
    return {recorded.key,
            {results.begin() + 1, results.end()},
            std::move(captured.graph),
            std::move(plan),
            std::move(replay)};
  }

  std::shared_ptr<torch::nn::Module> model_;
  Loss loss_;
  torch::optim::Optimizer& optimizer_;
  Options options_;
  StepPlanner planner_;
  Prober prober_;
  std::list<Variant> variants_;  // the latest first
  Bytes largest_shown_ = 0;
};

AnyStep::AnyStep(std::shared_ptr<torch::nn::Module> model, Loss loss,
                 torch::optim::Optimizer& optimizer, const Options& options)
    : state_(std::make_unique<State>(std::move(model), std::move(loss), optimizer, options)) {}

AnyStep::AnyStep(AnyStep&&) noexcept = default;
AnyStep& AnyStep::operator=(AnyStep&&) noexcept = default;
AnyStep::~AnyStep() = default;

at::Tensor AnyStep::train(const std::vector<at::Tensor>& batch) {
  return state_->train(batch);
}

const Plan& AnyStep::plan() const {
  return state_->latest().plan;
}

const Graph& AnyStep::graph() const {
  return state_->latest().graph;
}

std::string AnyStep::table() const {
  return plan_table(plan(), baseline);
}

void AnyStep::forget() {
  state_->forget();
}

}  // namespace remate::libtorch
