#include "calls.hpp"

#include <nanobind/stl/optional.h>
#include <nanobind/stl/pair.h>
#include <nanobind/stl/string.h>

#include <cmath>

namespace remate::python {
namespace {

using tape::Key;
using tape::mix;

bool is_sequence(nb::handle value) {
  return PyList_Check(value.ptr()) || PyTuple_Check(value.ptr());
}

template <typename Visit>
void for_each_tensor(nb::handle value, const Visit& visit) {
  if (is_tensor(value)) {
    visit(value);
  } else if (is_sequence(value)) {
    for (const nb::handle item : value) for_each_tensor(item, visit);
  }
}

TorchOp describe_op(nb::handle op) {
  const nb::object facts = torch().native.attr("describe_op")(op);
  const auto flag = [&](const char* name) { return is_true(facts.attr(name)); };
  TorchOp found;
  found.kind = nb::cast<std::string>(facts.attr("kind"));
  found.key = tape::key_of(nb::str(op).c_str());
  found.is_trusted = flag("is_trusted");
  found.is_filler = flag("is_filler");
  found.only_allocates = flag("only_allocates");
  found.picks = flag("picks");
  found.reads_value = flag("reads_value");
  found.has_dynamic_shape = flag("has_dynamic_shape");
  found.has_erratic_workspace = flag("has_erratic_workspace");
  found.is_collective = flag("is_collective");
  found.op = nb::borrow(op);
  found.function = facts.attr("function");
  found.filler = nb::cast<std::optional<int>>(facts.attr("filler"));
  found.is_ignored = flag("is_ignored");
  found.only_views = flag("only_views");
  found.adopts = flag("adopts");
  found.is_elementwise = flag("is_elementwise");
  found.decides = flag("decides");
  found.may_have_effects = flag("may_have_effects");
  for (const nb::handle each : facts.attr("parameters")) {
    found.parameters.push_back({each.attr("name"), is_true(each.attr("is_written")),
                                is_true(each.attr("is_size")), is_true(each.attr("is_dropout"))});
  }
  return found;
}

Settings::Scope scope_of(const TorchOp& op, const Device& device) {
  using enum Settings::Scope;
  return op.is_elementwise ? elementwise : device.is_cpu ? cpu : all;
}

class TorchKernel : public tape::Kernel {
 public:
  struct Operand {
    std::optional<std::size_t> input;  // a running statistic has none, and gets a stand-in
    tape::Place place;
  };
  struct Output {
    std::size_t position = 0;
    tape::Place place;
  };

  std::vector<tape::BufferPtr> run(std::span<const tape::BufferPtr> inputs) const override {
    Repeating::apply(*settings);
    const nb::object result =
        op->is_filler ? filled_like(outputs.front().place, op->filler) : call(inputs);
    std::vector<tape::BufferPtr> buffers;
    std::size_t position = 0;
    for_each_tensor(result, [&](nb::handle tensor) {
      if (buffers.size() < outputs.size() && outputs[buffers.size()].position == position) {
        buffers.push_back(
            std::make_shared<TorchBuffer>(nb::borrow(tensor), outputs[buffers.size()].place));
      }
      ++position;
    });
    return buffers;
  }

  const TorchOp* op = nullptr;
  std::shared_ptr<const Settings> settings;
  std::vector<Argument> arguments;
  nb::object keywords;  // the names of the last arguments, if they have any
  std::vector<Operand> operands;
  std::vector<Output> outputs;
  nb::object random;  // calls a function with the generator as it was

 private:
  nb::object value_of(const Argument& argument, std::span<const tape::BufferPtr> inputs) const {
    if (argument.value) return argument.value;
    if (argument.operand) {
      const auto& [input, place] = operands[*argument.operand];
      return input ? as_torch(inputs[*input]).tensor_at(place) : filled_like(place, 1);
    }
    nb::list items;
    for (const Argument& item : argument.items) items.append(value_of(item, inputs));
    return items;
  }

  nb::object call(std::span<const tape::BufferPtr> inputs) const {
    std::vector<nb::object> values;
    values.reserve(arguments.size() + 1);
    if (random) values.push_back(op->function);
    for (const Argument& argument : arguments) values.push_back(value_of(argument, inputs));
    std::vector<PyObject*> pointers(values.size());
    std::ranges::transform(values, pointers.begin(), &nb::handle::ptr);
    const std::size_t positional = values.size() - (keywords ? nb::len(keywords) : 0);
    return checked(PyObject_Vectorcall((random ? random : op->function).ptr(), pointers.data(),
                                       positional, keywords.ptr()));
  }
};

}  // namespace

const TorchOp& TorchOp::of(nb::handle op) {
  static auto* const known = new std::unordered_map<PyObject*, TorchOp>;
  const auto found = known->find(op.ptr());
  if (found != known->end()) return found->second;
  return known->emplace(op.ptr(), describe_op(op)).first->second;
}

TorchInvocation::TorchInvocation(const TorchOp& op, nb::handle args, nb::handle kwargs,
                                 const Device& device, nb::handle pass)
    : op_(&op),
      args_(args),
      kwargs_(kwargs),
      device_(device.object),
      pass_(pass),
      settings_(Settings::now(scope_of(op, device))) {
  static const auto* const unnamed = new TorchOp::Parameter;
  operation = &op;
  choices = settings_->key;
  const std::size_t count = nb::len(args);
  arguments_.reserve(count);
  tensors_.reserve(count);
  operands.reserve(count);
  for (std::size_t at = 0; at < count; ++at) {
    const auto& parameter = at < op.parameters.size() ? op.parameters[at] : *unnamed;
    arguments_.push_back(read(PyTuple_GET_ITEM(args.ptr(), at), parameter));
  }
  if (!kwargs.is_none()) {
    for (const auto& item : nb::borrow<nb::dict>(kwargs)) {
      const auto found = std::ranges::find_if(
          op.parameters, [&](const auto& parameter) { return parameter.name.equal(item.first); });
      choices = mix(choices, found - op.parameters.begin());
      arguments_.push_back(read(item.second, found == op.parameters.end() ? *unnamed : *found));
    }
  }
  for (std::size_t at = 0; at < operands.size(); ++at) operands[at].tensor = &tensors_[at];
  const auto dropout = std::ranges::find(op.parameters, true, &TorchOp::Parameter::is_dropout);
  if (op.may_have_effects && (dropout == op.parameters.end() || has_dropout_)) read_effects();
  if (!is_true(torch().has_forward_gradients())) {
    in_function = nb::cast<tape::NodeNumber>(torch().next_node_number()) - 1;
  }
}

Argument TorchInvocation::read(nb::handle value, const TorchOp::Parameter& parameter) {
  PyObject* const raw = value.ptr();
  if (is_tensor(value)) {
    const std::size_t first = tensors_.size();
    is_plain &= TorchTensor::add_parts(value, tensors_);
    operands.resize(tensors_.size(), {.role = parameter.is_written ? Role::written : Role::read});
    return {.operand = first};
  }
  if (is_sequence(value)) {
    const std::size_t before = tensors_.size();
    Argument list;
    for (const nb::handle item : value) list.items.push_back(read(item, parameter));
    choices = mix(choices, list.items.size());
    if (tensors_.size() > before) return list;
  } else if (PyBool_Check(raw) || value.is_none()) {
    choices = mix(choices, value.is_none() ? 2 : is_true(value));
  } else if (PyLong_Check(raw) || PyFloat_Check(raw)) {
    // A number goes into the call's key only if it may bear on memory or on drawing. Any other,
    // such as a float factor, is mere data.
    const double number = std::clamp(nb::cast<double>(value), -0x1p62, 0x1p62);
    const auto whole = std::isnan(number) ? 0 : static_cast<std::int64_t>(std::ceil(number));
    has_dropout_ |= parameter.is_dropout && number != 0;
    if (parameter.is_size) {
      sizes.push_back(whole);
    } else if (parameter.is_dropout || (PyLong_Check(raw) && !op_->is_elementwise)) {
      choices = mix(choices, whole);
    }
  } else {
    choices = mix(choices, tape::key_of(nb::str(torch().native.attr("name_of")(value)).c_str()));
  }
  return {.value = nb::borrow(value)};
}

void TorchInvocation::read_effects() {
  effects_ =
      torch().native.attr("effects_of")(op_->op, args_, kwargs_.is_none() ? nb::dict() : kwargs_);
  draws = is_true(effects_.attr("draws"));
  has_own_random_state = is_true(effects_.attr("has_own_random_state"));
  for (const nb::handle statistic : effects_.attr("statistics")) {
    for (std::size_t at = 0; at < operands.size(); ++at) {
      if (tensors_[at].object.is(statistic)) operands[at].role = Role::statistic;
    }
  }
}

Bytes TorchInvocation::guess_output_bytes(Bytes input_bytes) {
  const nb::object guess = torch().native.attr("guess_output_bytes");
  return nb::cast<Bytes>(guess(op_->op, args_, kwargs_, input_bytes));
}

Key TorchInvocation::random_state() {
  return nb::cast<std::int64_t>(torch().native.attr("random_state")(device_));
}

void TorchInvocation::save_random_state() {
  random_ = torch().native.attr("rewinder")(effects_, args_, kwargs_, pass_);
}

void TorchInvocation::run() {
  result = call_with(op_->function, args_, kwargs_);
}

tape::Cost TorchInvocation::measure() {
  return run_with("measure");
}

tape::Cost TorchInvocation::run_with(const char* meter) {
  const nb::object found = torch().native.attr(meter)(device_, op_->function, args_, kwargs_);
  result = found[0];
  return {.seconds = nb::cast<double>(found[1]), .peak_bytes = nb::cast<Bytes>(found[2])};
}

tape::Cost TorchInvocation::measure_again() {
  results_.reset();
  outputs_.clear();
  result.reset();
  return run_with("time_again");
}

const tape::Invocation::Results& TorchInvocation::results() {
  if (results_) return *results_;
  Results& found = results_.emplace();
  for_each_tensor(result, [&](nb::handle tensor) {
    found.is_plain &= TorchTensor::add_parts(tensor, outputs_);
  });
  for (const TorchTensor& output : outputs_) found.tensors.push_back(&output);
  found.is_decision = op_->decides;
  if (op_->has_dynamic_shape) {
    nb::list tensors;
    for (const TorchTensor& output : outputs_) tensors.append(output.object);
    found.is_decision = is_true(torch().native.attr("is_decision")(op_->op, tensors));
  }
  return found;
}

std::unique_ptr<tape::Kernel> TorchInvocation::kernel(
    std::span<const std::optional<std::size_t>> inputs, std::span<const std::size_t> outputs) {
  auto made = std::make_unique<TorchKernel>();
  made->op = op_;
  made->settings = settings_;
  made->arguments = std::move(arguments_);
  if (!kwargs_.is_none() && nb::len(kwargs_) > 0) made->keywords = nb::tuple(kwargs_);
  made->operands.reserve(inputs.size());
  for (std::size_t at = 0; at < inputs.size(); ++at) {
    made->operands.push_back({inputs[at], std::move(tensors_[at].place)});
  }
  for (const std::size_t at : outputs) made->outputs.push_back({at, std::move(outputs_[at].place)});
  made->random = random_;
  return made;
}

}  // namespace remate::python
