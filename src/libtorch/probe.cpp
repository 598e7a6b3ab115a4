#include "libtorch/probe.hpp"

#include <ATen/Context.h>
#include <ATen/Parallel.h>
#include <ATen/ops/full.h>
#include <c10/util/ScopeExit.h>

#include <algorithm>
#include <string_view>

#include "libtorch/pointers.hpp"
#include "libtorch/random_state.hpp"
#include "remate/libtorch.hpp"

namespace remate::libtorch {
namespace {

// What the made-up inputs hold.
struct Filling {
  double real = 0;
  int integer = 0;
};

// Returns the fillings in the order to try them. Zero is a valid index, and one a valid divisor.
std::vector<Filling> fillings_for(const Call& call) {
  if (call.rule().rejects_zeros) return {{1, 1}};
  // A half is a valid probability and a valid scale, and unlike zero it shows a dropout mask.
  if (call.is_foreign()) return {{0.5, 0}, {1, 1}, {0, 0}};
  return {{0, 0}, {1, 1}};
}

at::Tensor filled(const Layout& layout, Filling filling) {
  const auto count = layout.bytes() / static_cast<Bytes>(elementSize(layout.dtype));
  const at::TensorOptions options = at::TensorOptions(layout.dtype).device(layout.device);
  const double value = isIntegralType(layout.dtype, true) ? filling.integer : filling.real;
  return layout.on(at::full({count}, value, options).storage());
}

// Inputs are borrowed or shared where they can be, so that a probe holds no more than a plan.
Tensors stand_ins(const Call& call, const Tensors& inputs, const Tensors& real, Filling filling) {
  Tensors made;
  std::map<std::string, at::Tensor> shared;
  for (std::size_t at = 0; at < inputs.size(); ++at) {
    const Layout layout = Layout::of(inputs[at]).from_start();
    if (std::ranges::count(call.writes(), at) + std::ranges::count(call.statistics(), at) > 0) {
      made.push_back(filled(layout, filling));
    } else if (real[at].defined()) {
      made.push_back(call.is_foreign() ? copy_on_write(real[at]) : real[at]);
    } else {
      // A write to one input of a foreign op must not look like a write to another.
      const void* storage =
          call.is_foreign() ? inputs[at].storage().unsafeGetStorageImpl() : nullptr;
      at::Tensor& tensor = shared[c10::str(layout.text(), storage)];
      if (!tensor.defined()) tensor = filled(layout, filling);
      made.push_back(tensor);
    }
  }
  return made;
}

// Two runs are compared by hash, since their outputs may not fit in the budget together.
std::size_t hash_of(const at::Tensor& tensor) {
  const at::Tensor dense = (tensor.is_non_overlapping_and_dense() ? tensor : tensor.clone()).cpu();
  return std::hash<std::string_view>()(
      {static_cast<const char*>(dense.const_data_ptr()), dense.nbytes()});
}

Finding::Output describe_output(const Call& call, const Tensors& inputs, const Tensors& results,
                                std::size_t place) {
  const at::Tensor& tensor = results[place];
  Finding::Output output{Layout::of(tensor), static_cast<Bytes>(tensor.storage().nbytes())};
  for (std::size_t at = 0; at < inputs.size(); ++at) {
    if (!tensor.is_same(inputs[at])) continue;
    output.input = at;
    return output;
  }
  const auto shares = [&](const at::Tensor& other) { return tensor.is_alias_of(other); };
  if (std::ranges::any_of(inputs, shares)) {
    throw UnsupportedError(call.name() + " returns a view that its schema does not declare");
  }
  const auto first =
      static_cast<std::size_t>(std::ranges::find_if(results, shares) - results.begin());
  if (first < place) output.twin = first;
  return output;
}

struct Trial {
  Finding finding;
  std::vector<std::size_t> hashes;  // one for each tensor that a foreign op returned or wrote
};

Trial run_alone(const Call& call, const Tensors& inputs, at::Device device) {
  const RandomState before(call.generators(inputs, device));
  const auto rewind = c10::make_scope_exit([&] { before.restore(); });
  const WriteWatch watch(call.is_foreign() ? inputs : Tensors());
  Finding finding{.writes = call.writes()};
  const Measurement measured = measure([&] { finding.results = call(inputs); }, device);
  for (const std::size_t at : watch.written()) {
    if (std::ranges::count(finding.writes, at) == 0) finding.writes.push_back(at);
  }

  const Tensors results = tensors_in(finding.results);
  Bytes output_bytes = 0;
  Tensors ghosts;
  for (std::size_t at = 0; at < results.size(); ++at) {
    const Finding::Output& output =
        finding.outputs.emplace_back(describe_output(call, inputs, results, at));
    output_bytes += output.input || output.twin ? 0 : output.storage_bytes;
    ghosts.push_back(output.layout.ghost(output.storage_bytes));
  }
  finding.results = with_tensors(finding.results, ghosts);
  finding.seconds = measured.seconds;
  finding.workspace = std::max<Bytes>(0, measured.added_bytes - output_bytes);

  std::vector<std::size_t> hashes;
  if (call.is_foreign()) {
    for (const at::Tensor& result : results) hashes.push_back(hash_of(result));
    for (const std::size_t at : finding.writes) hashes.push_back(hash_of(inputs[at]));
  }
  return {std::move(finding), std::move(hashes)};
}

Finding run_twice(const Call& call, const std::function<Tensors()>& make_inputs,
                  at::Device device) {
  const Trial cold = run_alone(call, make_inputs(), device);
  auto [warm, hashes] = run_alone(call, make_inputs(), device);
  // On a GPU the first run may try out algorithms, with whatever memory is free.
  if (device.is_cpu()) {
    warm.seconds = std::min(cold.finding.seconds, warm.seconds);
    warm.workspace = std::max(cold.finding.workspace, warm.workspace);
  }
  warm.is_repeatable = hashes == cold.hashes;
  // Different results mean that the op has hidden state, which the probe has now changed for good.
  // Only on a GPU may they be mere rounding.
  if (!warm.is_repeatable && (device.is_cpu() || at::globalContext().deterministicAlgorithms())) {
    throw UnsupportedError(call.name() +
                           " gave two results for the same inputs and random state: make it draw "
                           "from libtorch's generator, take any other state as a tensor, and fill "
                           "all of its outputs");
  }
  return std::move(warm);
}

}  // namespace

const Finding& Prober::find(const Call& call, const Tensors& inputs, const Tensors& real,
                            at::Device device) {
  const std::string key = c10::str(call.key(inputs), ' ', at::get_num_threads());
  if (const auto known = findings_.find(key); known != findings_.end()) return known->second;
  const auto run_on = [&](Filling filling) -> const Finding& {
    Finding finding = run_twice(
        call, [&] { return stand_ins(call, inputs, real, filling); }, device);
    return findings_[key] = std::move(finding);
  };
  const std::vector<Filling> fillings = fillings_for(call);
  for (std::size_t at = 0;; ++at) {
    const bool is_last = at + 1 == fillings.size();
    try {
      return run_on(fillings[at]);
    } catch (const UnsupportedError&) {
      throw;
    } catch (c10::Error& error) {
      if (!is_last) continue;
      error.add_context("Remate ran " + call.name() + " on made-up values, to size it");
      throw;
    } catch (const std::exception&) {
      if (is_last) throw;
    }
  }
}

}  // namespace remate::libtorch
