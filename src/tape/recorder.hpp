// Puts each call on the tape, and decides whether it is safe to repeat.
#pragma once

#include <algorithm>

#include "tape/tape.hpp"

namespace remate::tape {

// A call that the framework is about to make.
class Invocation : public Interface {
 public:
  enum class Role : std::uint8_t { read, written, statistic };
  struct Operand {
    const Tensor* tensor = nullptr;
    Role role = Role::read;
  };
  struct Results {
    std::vector<const Tensor*> tensors;
    bool is_plain = true;      // each result is fully described by its storage and place
    bool is_decision = false;  // a repeat that rounded differently would choose other indices
  };

  virtual Bytes guess_output_bytes(Bytes input_bytes) = 0;
  virtual Key random_state() = 0;
  // Called before a call that draws random numbers, so that a repeat can draw the same ones.
  virtual void save_random_state() = 0;
  virtual void run() = 0;
  // Runs the call and measures it. The caller works out the cost's workspace.
  virtual Cost measure() = 0;
  // Drops the results and reruns the call with the kernel warm. The peak is 0 if it was not read.
  virtual Cost measure_again() = 0;
  virtual const Results& results() = 0;
  // Makes the kernel that repeats this call. `inputs` has each operand's position among the
  // kernel's inputs, or nothing if it is not read. `outputs` are the positions of the kernel's
  // outputs among the results.
  virtual std::unique_ptr<Kernel> kernel(std::span<const std::optional<std::size_t>> inputs,
                                         std::span<const std::size_t> outputs) = 0;

  const Operation* operation = nullptr;
  std::vector<Operand> operands;
  Key choices = 0;  // a hash of the other arguments and settings that bear on memory
  Sizes sizes;      // the arguments whose growth can only add to the call's memory
  bool is_plain = true;
  bool draws = false;
  bool has_own_random_state = false;      // a repeat would draw other numbers
  std::optional<NodeNumber> in_function;  // the node of the custom autograd function that calls it
};

class Recorder {
 public:
  Recorder(std::shared_ptr<Tape> tape, PassPtr pass, std::shared_ptr<const Layer> layer);

  // The size of its input shows in the outline, since a frozen layer saves nothing.
  void enter(std::shared_ptr<const Layer> layer, Bytes input_bytes);
  void leave_to(std::size_t depth) {
    layers_.resize(std::clamp<std::size_t>(depth, 1, this->depth()));
  }
  std::size_t depth() const { return layers_.size(); }
  void note_node(NodeNumber node) { owner->note_node(node, layers_.back().layer); }

  void record(Invocation& invocation);
  // Records a call that only makes a view. It takes the base tensor, since the new view does not
  // share the base's version counter yet.
  void view(const Operation& operation, const Tensor& tensor);
  // Adds a tensor that was made from the host's data. If `may_change`, its maker can write to it.
  void adopt(const Tensor& tensor, bool may_change);
  // Runs a call that is not recorded but takes memory during the step, and counts its outputs. With
  // `is_of_step`, its inputs count too.
  void count(Invocation& invocation, bool is_of_step);

  // For a call that the recorder cannot see: `allow` makes room before it, and `take_result` adds
  // each of its results, pinned, afterwards.
  void allow(Bytes peak_bytes, std::span<const Tensor* const> inputs = {});
  void take_result(const Tensor& tensor);
  // Returns a saved tensor's memory to a backward that builds a graph, which is recorded like
  // forward and has no plan. The caller makes a tensor of it, and passes that to Storages::revive.
  // Returns null if the user's code still has the storage.
  BufferPtr recall(const Saved& saved);

  PassPtr owner;

 private:
  // A layer that is running, and how many calls it has made so far.
  struct Frame {
    std::shared_ptr<const Layer> layer;
    std::int64_t calls = 0;
  };
  struct Inputs;

  Inputs meet_inputs(const Invocation& invocation);
  void follow(const Invocation& invocation, const Inputs& inputs);
  CallPtr new_call(const Invocation& invocation, const Inputs& inputs);
  void overwrite(const Inputs& inputs);
  std::vector<StorageId> weights_among(std::span<const Tensor* const> tensors);
  std::optional<Cost> make_room_for(Invocation& invocation, Key key, std::optional<Cost> borrowed,
                                    const Call* call, bool is_recorded);
  Cost measure(Invocation& invocation, Key key);
  void connect(const CallPtr& call, Invocation& invocation, const Inputs& inputs,
               std::span<const EntryPtr> outputs, std::span<const std::size_t> positions);
  BufferPtr remake_with_spares(const CellPtr& cell, Bytes peak_bytes);
  void note_level(Bytes bytes);
  void note_level(const Invocation& invocation, Bytes level_before, const Cost& cost);

  std::shared_ptr<Tape> tape_;
  Storages* storages_;
  Experience* experience_;
  std::vector<Frame> layers_;
};

}  // namespace remate::tape
