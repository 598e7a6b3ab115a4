// An ATen call as the recorder sees it, and the kernel that repeats it.
#pragma once

#include "settings.hpp"
#include "tape/recorder.hpp"
#include "tensors.hpp"

namespace remate::python {

// What remate.torch._tape.native.describe_op finds in an op's schema and in src/aten.
struct TorchOp : tape::Operation {
  struct Parameter {
    nb::object name;
    bool is_written = false;
    bool is_size = false;
    bool is_dropout = false;  // the op draws only if this is not zero
  };

  // Returns the op's description, which is cached for the life of the process.
  static const TorchOp& of(nb::handle op);

  nb::object op;
  nb::object function;
  std::vector<Parameter> parameters;
  std::optional<int> filler;
  bool is_ignored = false;  // the op touches no data
  bool only_views = false;
  bool adopts = false;  // the op takes in a tensor that was made from the host's data
  bool is_elementwise = false;
  bool decides = false;
  bool may_have_effects = false;  // the op may draw, or update running statistics
};

// The device that the model trains on.
struct Device {
  nb::object object;
  bool is_cpu = nb::object(object.attr("type")).equal(nb::str("cpu"));
};

// One argument of a call.
struct Argument {
  nb::object value;                    // set if the argument has no tensor in it
  std::optional<std::size_t> operand;  // set if the argument is a plain tensor
  std::vector<Argument> items;         // set if the argument is a list with tensors in it
};

class TorchInvocation : public tape::Invocation {
 public:
  // `pass` is the Python object that gets the generators' states.
  TorchInvocation(const TorchOp& op, nb::handle args, nb::handle kwargs, const Device& device,
                  nb::handle pass);

  Bytes guess_output_bytes(Bytes input_bytes) override;
  tape::Key random_state() override;
  void save_random_state() override;
  void run() override;
  tape::Cost measure() override;
  tape::Cost measure_again() override;
  const Results& results() override;
  std::unique_ptr<tape::Kernel> kernel(std::span<const std::optional<std::size_t>> inputs,
                                       std::span<const std::size_t> outputs) override;

  nb::object result;

 private:
  Argument read(nb::handle value, const TorchOp::Parameter& parameter);
  void read_effects();
  tape::Cost run_with(const char* meter);

  const TorchOp* op_;
  nb::handle args_, kwargs_, device_, pass_;
  std::shared_ptr<const Settings> settings_;
  std::vector<Argument> arguments_;
  std::vector<TorchTensor> tensors_, outputs_;
  std::optional<Results> results_;
  bool has_dropout_ = false;
  nb::object effects_, random_;
};

}  // namespace remate::python
