#include "libtorch/recorder.hpp"

#include <c10/util/hash.h>
#include <c10/util/strides.h>

#include <algorithm>

#include "libtorch/intercept.hpp"
#include "libtorch/pointers.hpp"
#include "remate/libtorch.hpp"

namespace remate::libtorch {
namespace {

const c10::StorageImpl* storage_of(const at::Tensor& tensor) {
  return tensor.storage().unsafeGetStorageImpl();
}

ValueRecord record_of(const Layout& layout, Bytes bytes) {
  return {.shape = layout.shape, .bytes = bytes};
}

// The view that lies in the storage of `base` as `layout` does in that of `root`.
at::Tensor view_like(const at::Tensor& base, const Layout& layout, const Layout& root) {
  const auto item_bytes = static_cast<Bytes>(elementSize(root.dtype));
  return layout.on(base.storage(), (base.storage_offset() - root.offset) * item_bytes);
}

void refuse_if_data_matters(const Call& call, const Tensors& inputs) {
  if (call.has_tag(at::Tag::data_dependent_output)) {
    const std::string hint = call.kind() == "_local_scalar_dense" ? " (that is, item())" : "";
    throw UnsupportedError(call.name() + hint +
                           " reads a tensor's values, and it has none while Remate captures the "
                           "step: move that out of the model and the loss");
  }
  const auto is_mask = [](const at::Tensor& input) { return input.scalar_type() == at::kBool; };
  const bool is_sized_by_data = call.aten_kind() != "index" || std::ranges::any_of(inputs, is_mask);
  if (call.has_tag(at::Tag::dynamic_output_shape) && is_sized_by_data) {
    throw UnsupportedError("the size of the output of " + call.name() + " depends on data");
  }
  if (call.aten_kind().starts_with("resize") || call.aten_kind() == "set_" ||
      call.name().find("c10d") != std::string::npos) {
    throw UnsupportedError("Remate cannot plan " + call.name());
  }
}

// A plan reads a constant on every step, long after the code that made it has returned.
void refuse_if_short_lived(const at::Tensor& constant) {
  const c10::Storage& storage = constant.storage();
  if (is_sealed(storage)) {
    throw UnsupportedError(
        "the step uses a tensor that it kept from an earlier step, and that has no values: keep a "
        "detached clone() of it");
  }
  if (storage.nbytes() > 0 && storage.data_ptr().get_context() == nullptr) {
    throw UnsupportedError(
        "the step uses a tensor from from_blob(), whose memory may be gone when the plan runs: "
        "pass it in the batch, or make it before the step and register it as a buffer");
  }
}

}  // namespace

Recorder::~Recorder() {
  for (const auto& [storage, root] : roots_) {
    if (root.is_sealed) unseal(root.real.storage());
  }
}

Recorder::Root& Recorder::add_root(const at::Tensor& tensor, ValueId value) {
  Root root{tensor.storage().getWeakStorageImpl(), value, Layout::of(tensor)};
  return roots_.emplace(storage_of(tensor), std::move(root)).first->second;
}

at::Tensor Recorder::add_batch(const at::Tensor& tensor) {
  const Layout layout = Layout::of(tensor).from_start();
  at::Tensor ghost = layout.ghost(layout.bytes());
  // A batch that is cut from a larger tensor counts only its own elements.
  const Bytes bytes = std::min(layout.bytes(), static_cast<Bytes>(tensor.nbytes()));
  add_root(ghost, trace_.add_resident("batch", record_of(layout, bytes))).real = tensor;
  return ghost;
}

Recorder::Root& Recorder::add_resident(const std::string& name, const at::Tensor& tensor) {
  const auto bytes = static_cast<Bytes>(tensor.storage().nbytes());
  Root& root =
      add_root(tensor, trace_.add_resident(name, record_of(Layout::of(tensor), bytes), tensor));
  root.real = tensor;
  root.layer = name.substr(0, name.find('.') == std::string::npos ? 0 : name.rfind('.'));
  return root;
}

void Recorder::add_weight(const std::string& name, const at::Tensor& tensor) {
  if (!tensor.defined() || roots_.contains(storage_of(tensor))) return;
  add_resident(name, tensor).seal_real();
}

void Recorder::Root::seal_real() {
  if (!real.defined() || libtorch::is_sealed(real.storage())) return;
  seal(real.storage());
  is_sealed = true;
}

Recorder::Root& Recorder::root_of(const at::Tensor& tensor) {
  Layout::of(tensor);  // only a dense one has a storage
  if (const auto known = roots_.find(storage_of(tensor)); known != roots_.end())
    return known->second;
  refuse_if_short_lived(tensor);
  Root& root = add_resident("constant", tensor);
  root.is_constant = true;
  if (tensor.dim() == 0 && tensor.is_cpu() && !tensor.requires_grad()) {
    root.number = std::hash<std::string_view>()(
        {static_cast<const char*>(tensor.const_data_ptr()), tensor.nbytes()});
  }
  return root;
}

// A scalar argument is wrapped in a new tensor at each call, so it is hashed by value. Other
// constants are hashed by address.
std::int64_t Recorder::signature() const {
  std::size_t constants = 0;
  for (const auto& [storage, root] : roots_) {
    if (!root.is_constant) continue;
    const bool is_number = root.number && !root.is_written;
    constants += c10::get_hash(root.value, is_number ? *root.number : c10::get_hash(storage));
  }
  return static_cast<std::int64_t>(c10::hash_combine(signature_, constants));
}

void Recorder::sign(const Call& call, const Tensors& inputs) {
  signature_ = c10::hash_combine(signature_, c10::get_hash(call.key(inputs)));
  for (const at::Tensor& input : inputs) {
    const ValueId value = root_of(input).value;
    signature_ = c10::hash_combine(
        signature_, c10::get_hash(value, input.storage_offset(), input.requires_grad()));
  }
  for (const at::Generator& generator : call.generators(inputs, device_)) {
    signature_ = c10::hash_combine(signature_, c10::get_hash(generator.unsafeGetGeneratorImpl()));
  }
}

std::map<ValueId, c10::Storage> Recorder::living_ghosts() const {
  std::map<ValueId, c10::Storage> living;
  for (const auto& [address, root] : roots_) {
    auto storage = root.real.defined() ? nullptr : root.storage.lock();
    if (storage) living.emplace(root.value, c10::Storage(std::move(storage)));
  }
  return living;
}

at::Tensor Recorder::real_for(const Call& call, const at::Tensor& tensor) {
  const Root& root = root_of(tensor);
  // Recorded writes have not run, so a written tensor's data may not be a valid index or
  // probability. The probe then makes up values.
  const bool is_checked =
      !tensor.is_floating_point() || call.may_draw() || call.rule().rejects_zeros;
  if (!root.real.defined() || (root.is_written && is_checked)) return {};
  const Layout layout = Layout::of(tensor);
  return layout == root.layout ? root.real : view_like(root.real, layout, root.layout);
}

ValueId Recorder::value_of(const at::Tensor& tensor) {
  const Root& root = root_of(tensor);
  const Layout layout = Layout::of(tensor);
  if (layout == root.layout) return root.value;
  ValueRecord view = record_of(layout, static_cast<Bytes>(tensor.nbytes()));
  view.view_of = root.value;
  const auto rebuild = [layout, whole = root.layout](Tensors& inputs, bool) -> Tensors {
    return {view_like(inputs.front(), layout, whole)};
  };
  return trace_.add_node({.kind = "view", .inputs = {root.value}, .outputs = {view}}, {rebuild})[0];
}

ValueId Recorder::own_gradient(const at::Tensor& gradient, const at::Tensor& weight) {
  Root& root = root_of(gradient);
  const ValueId value = value_of(gradient);
  Layout wanted = Layout::of(weight).from_start();
  if (!weight.is_non_overlapping_and_dense())
    wanted.strides = at::IntArrayRef(c10::contiguous_strides(wanted.shape)).vec();
  bool is_alike = gradient.storage().nbytes() == gradient.nbytes();
  for (std::int64_t axis = 0; axis < gradient.dim(); ++axis) {
    is_alike =
        is_alike && (gradient.size(axis) == 1 || gradient.stride(axis) == wanted.strides[axis]);
  }
  // An optimizer may keep a gradient as its state, and change it.
  if (is_alike && !root.real.defined() && !std::exchange(root.is_gradient, true)) return value;
  const auto copy = [wanted](Tensors& inputs, bool) -> Tensors {
    return {wanted.empty().copy_(inputs.front())};
  };
  const NodeRecord record{.kind = "clone",
                          .phase = Phase::backward,
                          .inputs = {value},
                          .outputs = {record_of(wanted, wanted.bytes())}};
  return trace_.add_node(record, {copy}).front();
}

NodeRecord Recorder::describe(const Call& call, const Tensors& inputs, const Finding& finding) {
  NodeRecord record{.kind = call.kind(), .phase = phase_};
  for (std::size_t at = 0; at < inputs.size(); ++at) {
    record.inputs.push_back(value_of(inputs[at]));
    Root& root = root_of(inputs[at]);
    if (!root.layer.empty()) layer_ = root.layer;
    if (std::ranges::count(call.statistics(), at) > 0) continue;
    const bool ignores_statistics = call.kind().ends_with("batch_norm_backward");
    if (root.last_advance && !ignores_statistics) {
      throw UnsupportedError(call.name() + " uses a running statistic after its BatchNorm has");
    }
    root.is_read = root.is_read || !ignores_statistics;
  }
  record.layer = layer_;
  record.workspace = finding.workspace;
  for (const std::size_t at : finding.writes) {
    record.writes.push_back(record.inputs[at]);
    Root& root = root_of(inputs[at]);
    root.is_written = true;
    if (root.real.defined() && root.real.is_alias_of(inputs[at])) root.seal_real();
  }
  if (call.may_draw()) record.effect = Effect::random;
  if (call.runs_once() || !finding.is_repeatable) record.effect = Effect::ordered;

  // A norm may repeat, on copies of its statistics, if nothing else depends on them.
  const auto is_shared = [&](std::size_t at) {
    return root_of(inputs[at]).is_read || !root_of(inputs[at]).real.defined();
  };
  const bool runs_once = std::ranges::any_of(call.statistics(), is_shared);
  for (const std::size_t at : call.statistics()) {
    if (runs_once) {
      record.writes.push_back(record.inputs[at]);
      continue;
    }
    std::optional<NodeId>& last = root_of(inputs[at]).last_advance;
    if (last) record.after.push_back(*last);
    last = static_cast<NodeId>(trace_.actions.size());
    record.effect = Effect::first;
    record.workspace += static_cast<Bytes>(inputs[at].nbytes());
  }
  if (runs_once) record.effect = Effect::ordered;
  return record;
}

const Finding& Recorder::probe(const Call& call, const Tensors& inputs) {
  Tensors real;
  for (const at::Tensor& input : inputs) real.push_back(real_for(call, input));
  const Unsealed readable(real);
  return prober_.find(call, inputs, real, device_);
}

torch::jit::Stack Recorder::add_call(const Call& call, const Tensors& inputs) {
  const Finding& finding = probe(call, inputs);
  NodeRecord record = describe(call, inputs, finding);
  record.seconds = finding.seconds;
  Tensors results;
  Tensors fresh;
  for (const auto& [layout, storage_bytes, input, twin] : finding.outputs) {
    if (input && layout.shape != inputs[*input].sizes()) {
      throw UnsupportedError(call.name() + " resizes the tensor that it writes to");
    }
    if (input || twin) {
      results.push_back(input ? inputs[*input] : layout.on(results[*twin].storage()));
      continue;
    }
    results.push_back(fresh.emplace_back(layout.ghost(storage_bytes)));
    record.outputs.push_back(record_of(layout, storage_bytes));
  }
  // An op that returns and writes nothing must be a check, so it runs once and in order.
  if (finding.results.empty() && record.writes.empty()) record.effect = Effect::ordered;

  Action action = as_action(call, finding);
  if (auto filler = fresh.empty() ? std::nullopt : as_filler(call, Layout::of(fresh[0]))) {
    action = std::move(*filler);
    record.inputs.clear();
  }
  action.generators = call.generators(inputs, device_);
  const std::vector<ValueId> values = trace_.add_node(std::move(record), std::move(action));
  for (std::size_t at = 0; at < fresh.size(); ++at) add_root(fresh[at], values[at]);
  return with_tensors(finding.results, results);
}

// libtorch's attention compares its query, key and value, to learn whether they are one tensor.
bool Recorder::add_comparison(const Call& call, const Tensors& inputs) {
  if (inputs[0].sizes() != inputs[1].sizes()) return false;
  if (inputs[0].is_alias_of(inputs[1]) && Layout::of(inputs[0]) == Layout::of(inputs[1]))
    return true;
  NodeRecord record = describe(call, inputs, {.workspace = inputs[0].numel()});
  record.effect = Effect::ordered;
  const auto check = [call](Tensors& given, bool) -> Tensors {
    if (!call(given).front().toBool()) return {};
    throw UnsupportedError(
        "aten::equal found two separate tensors equal, and the step was "
        "captured for when they differ");
  };
  trace_.add_node(std::move(record), {check});
  return false;
}

void Recorder::intercept(const c10::OperatorHandle& op, torch::jit::Stack& stack) {
  Tensors inputs;
  const Call call(op, stack, inputs);
  torch::jit::Stack results;
  sign(call, inputs);
  if (call.name() == "aten::equal") {
    results = {add_comparison(call, inputs)};
  } else {
    refuse_if_data_matters(call, inputs);
    results = call.only_views() ? call(inputs) : add_call(call, inputs);
  }
  stack.insert(stack.end(), results.begin(), results.end());
}

void Recorder::record(Phase phase, const std::function<void()>& function) {
  phase_ = phase;
  run_intercepted(function, [this](const auto& op, auto& stack) { intercept(op, stack); });
}

}  // namespace remate::libtorch
