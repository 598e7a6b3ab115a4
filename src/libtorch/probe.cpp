#include "libtorch/probe.hpp"

#include <ATen/Parallel.h>
#include <ATen/ops/full.h>

#include <algorithm>

#include "remate/libtorch.hpp"

namespace remate::libtorch {
namespace {

// Inputs are borrowed or shared where they can be, so that a probe holds no more than a plan.
Tensors stand_ins(const Call& call, const Tensors& inputs, const Tensors& real, int filler) {
  Tensors made;
  std::map<std::string, at::Tensor> shared;
  for (std::size_t at = 0; at < inputs.size(); ++at) {
    const bool is_changed =
        std::ranges::count(call.writes(), at) > 0 || std::ranges::count(call.statistics(), at) > 0;
    const Layout layout = Layout::of(inputs[at]).from_start();
    at::Tensor tensor = is_changed           ? at::Tensor()
                        : real[at].defined() ? real[at]
                                             : shared[layout.text()];
    if (!tensor.defined()) {
      const auto count = layout.bytes() / static_cast<Bytes>(elementSize(layout.dtype));
      const at::TensorOptions options = at::TensorOptions(layout.dtype).device(layout.device);
      tensor = layout.on(at::full({count}, filler, options).storage());
      if (!is_changed) shared[layout.text()] = tensor;
    }
    made.push_back(std::move(tensor));
  }
  return made;
}

Finding run_alone(const Call& call, const Tensors& inputs, at::Device device) {
  Finding finding;
  const Measurement measured = measure([&] { finding.results = call(inputs); }, device);
  Bytes output_bytes = 0;
  Tensors ghosts;
  for (const at::Tensor& tensor : tensors_in(finding.results)) {
    Finding::Output output{Layout::of(tensor), static_cast<Bytes>(tensor.storage().nbytes())};
    for (std::size_t at = 0; at < inputs.size(); ++at) {
      if (!output.input && tensor.is_same(inputs[at])) output.input = at;
    }
    const auto shares = [&](const at::Tensor& input) { return tensor.is_alias_of(input); };
    if (!output.input && std::ranges::any_of(inputs, shares)) {
      throw UnsupportedError(call.name() + " returns a view that its schema does not declare");
    }
    output_bytes += output.input ? 0 : output.storage_bytes;
    ghosts.push_back(output.layout.ghost(output.storage_bytes));
    finding.outputs.push_back(std::move(output));
  }
  finding.results = with_tensors(finding.results, ghosts);
  finding.seconds = measured.seconds;
  finding.workspace = std::max<Bytes>(0, measured.added_bytes - output_bytes);
  return finding;
}

Finding run_twice(const Call& call, const Tensors& inputs, at::Device device) {
  at::Generator generator = call.generator(device);
  const at::Tensor state = generator.get_state();
  const Finding cold = run_alone(call, inputs, device);
  Finding warm = run_alone(call, inputs, device);
  generator.set_state(state);
  // On a GPU the first run may try out algorithms, with whatever memory is free.
  if (device.is_cpu()) {
    warm.seconds = std::min(cold.seconds, warm.seconds);
    warm.workspace = std::max(cold.workspace, warm.workspace);
  }
  return warm;
}

}  // namespace

const Finding& Prober::find(const Call& call, const Tensors& inputs, const Tensors& real,
                            at::Device device) {
  const std::string key = c10::str(call.key(inputs), ' ', at::get_num_threads());
  if (const auto known = findings_.find(key); known != findings_.end()) return known->second;
  const auto run_on = [&](int filler) -> const Finding& {
    Finding finding = run_twice(call, stand_ins(call, inputs, real, filler), device);
    return findings_[key] = std::move(finding);
  };
  try {
    return run_on(0);  // a valid index
  } catch (const c10::Error&) {
    return run_on(1);  // a valid divisor
  }
}

}  // namespace remate::libtorch
