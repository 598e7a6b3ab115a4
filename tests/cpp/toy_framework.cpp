#include "toy_framework.hpp"

#include <numeric>

namespace remate::toy {
namespace {

struct Held : tape::Buffer {
  explicit Held(std::shared_ptr<Memory> given) : memory(std::move(given)) {}

  Bytes size() const override { return memory->bytes(); }
  bool is_shared() const override { return memory->tensors > 0; }
  tape::BufferPtr clone() const override { return Vector(memory->numbers).hold(); }
  tape::Key digest() const override {
    return std::accumulate(memory->numbers.begin(), memory->numbers.end(), tape::Key{}, tape::mix);
  }

  std::shared_ptr<Memory> memory;
};

struct Followed : tape::Storage, tape::Watch {
  explicit Followed(const std::shared_ptr<Memory>& given)
      : memory(given), version(given->version) {}

  bool is_alive() const override { return !memory.expired(); }
  tape::BufferPtr hold() const override {
    return is_alive() ? std::make_shared<Held>(memory.lock()) : nullptr;
  }
  bool has_changed() const override { return is_alive() && memory.lock()->version != version; }

  std::weak_ptr<Memory> memory;
  int version;
};

Vector vector_in(const tape::BufferPtr& buffer) {
  return Vector(static_cast<const Held&>(*buffer).memory);
}

Vector evaluate(const Function& function, const Vector& input) {
  ++allocator().runs;
  Vector output = function.is_in_place ? input : Vector(input.memory->numbers);
  for (std::int64_t& number : output.memory->numbers) number = function.apply(number);
  for (std::int64_t& number : input.memory->numbers) number += function.writes_unseen;
  return output;
}

struct Repeat : tape::Kernel {
  explicit Repeat(const Function& given) : function(&given) {}

  std::vector<tape::BufferPtr> run(std::span<const tape::BufferPtr> inputs) const override {
    const Vector output = evaluate(*function, vector_in(inputs.front()));
    return function->is_in_place ? std::vector<tape::BufferPtr>() : std::vector{output.hold()};
  }

  const Function* function;
};

struct Application : tape::Invocation {
  Application(const Function& given, const Vector& argument) : function(&given), input(&argument) {
    operation = function;
    operands = {{input, given.is_in_place ? Role::written : Role::read}};
  }

  Bytes guess_output_bytes(Bytes input_bytes) override { return input_bytes; }
  tape::Key random_state() override { return 0; }
  void save_random_state() override {}
  void run() override {
    output.clear();
    output.push_back(evaluate(*function, *input));
    found = {.tensors = {&output.front()}, .is_decision = function->decides};
  }
  tape::Cost measure() override {
    ++allocator().measurements;
    run();
    return {1, function->is_in_place ? 0 : input->bytes};
  }
  tape::Cost measure_again() override { return measure(); }
  const Results& results() override { return found; }
  std::unique_ptr<tape::Kernel> kernel(std::span<const std::optional<std::size_t>> /*inputs*/,
                                       std::span<const std::size_t> /*outputs*/) override {
    return std::make_unique<Repeat>(*function);
  }

  const Function* function;
  const Vector* input;
  std::vector<Vector> output;
  Results found;
};

tape::PassPtr open_pass(tape::Tape& tape, const Vector& batch) {
  tape.open_step({.batch = {batch.bytes}, .batch_bytes = batch.bytes}, {});
  tape::PassPtr pass = tape.add_pass(0);
  tape.storages.meet(batch, pass);
  return pass;
}

}  // namespace

Allocator& allocator() {
  static Allocator counts;
  return counts;
}

Memory::Memory(std::vector<std::int64_t> given) : numbers(std::move(given)) {
  allocator().level += bytes();
  allocator().peak = std::max(allocator().peak, allocator().level);
}

Memory::~Memory() {
  allocator().level -= bytes();
}

Vector::Vector(std::shared_ptr<Memory> given) : memory(std::move(given)) {
  ++memory->tensors;
  storage = memory.get();
  bytes = memory->bytes();
  place.shape = place.strides = tape::Dimensions(1);
  place.shape.set(0, std::ssize(memory->numbers));
  place.strides.set(0, 1);
}

Vector& Vector::operator=(Vector other) {
  tape::Tensor::operator=(other);
  std::swap(memory, other.memory);
  return *this;
}

tape::BufferPtr Vector::hold() const {
  return std::make_shared<Held>(memory);
}

std::shared_ptr<const tape::Storage> Vector::follow() const {
  return std::make_shared<Followed>(memory);
}

tape::WatchPtr Vector::watch(bool /*is_weight*/) const {
  return std::make_shared<Followed>(memory);
}

Function::Function(const std::string& name, std::function<std::int64_t(std::int64_t)> map)
    : Operation{.kind = name, .key = tape::key_of(name), .is_trusted = true},
      apply(std::move(map)) {}

struct Step::Saved : tape::Saved {
  void arm() override {}
  void give_up_tensor() override {
    tape->attach(*this, kept.front());
    kept.clear();
  }

  std::vector<Vector> kept;
};

Step::Step(const std::shared_ptr<tape::Experience>& experience, const Vector& batch)
    : tape(std::make_shared<tape::Tape>(experience)),
      pass_(open_pass(*tape, batch)),
      recorder_(tape, pass_, std::make_shared<tape::Layer>()) {}

Vector Step::call(const Function& function, const Vector& input) {
  if (tape->has_strayed()) tape->start_recording();
  if (!tape->is_recording()) return evaluate(function, input);
  Application application(function, input);
  recorder_.record(application);
  return application.output.front();
}

void Step::save(const Vector& vector) {
  const tape::NodeNumber node = std::ssize(saved_);
  Saved& saved = *saved_.emplace_back(std::make_shared<Saved>());
  if (tape->is_recording()) return tape->save(saved, vector, pass_, node);
  tape->note_saved(saved, vector.bytes, pass_, node);
  saved.kept.push_back(vector);
}

Vector Step::recall(std::size_t position) {
  const Saved& saved = *saved_[position];
  const tape::BufferPtr buffer = recorder_.recall(saved);
  if (!buffer) return vector_in(tape->unpack(saved));
  Vector vector = vector_in(buffer);
  tape->storages.revive(saved.entry, vector);
  return vector;
}

void Step::plan(Bytes budget, bool keeps_graph) {
  was_planned = true;
  tape->start_recording();
  tape->close(0);
  tape::Backward backward{.keeps_graph = keeps_graph};
  for (auto saved = saved_.rbegin(); saved != saved_.rend(); ++saved) {
    backward.stages.push_back({.name = "node",
                               .node = (*saved)->node,
                               .saved = {saved->get()},
                               .seconds = 1,
                               .unpacks_first = true});
  }
  const tape::Holdings held = tape->holdings();
  const tape::Frame frame{"toy", {{"held", held.outside + held.outputs + held.pinned}}};
  const tape::Forward forward(*tape, *pass_, 0);
  const tape::StepGraph source(*tape, backward, frame, forward.workspace());
  const tape::Choice choice = tape::choose(source, forward, false, [&](const auto& request) {
    if (request.wants_smallest) return smallest_plan(*request.graph, {.threads = 1});
    return remate::plan(*request.graph, {.bytes = budget}, {.threads = 1});
  });
  tape->learn(choice.best, {.is_reusable = true});
  tape->prepare_backward(choice.usable.script);
}

std::vector<std::int64_t> Step::backward(Bytes budget, bool keeps_graph) {
  tape->close(0);
  if (!tape->resume()) plan(budget, keeps_graph);
  tape->begin_backward();
  std::vector<std::int64_t> sums;
  for (std::size_t at = saved_.size(); at-- > 0;) {
    const Saved& saved = *saved_[at];
    if (const auto stage = tape->replay ? tape->replay->stage_of(saved) : std::nullopt) {
      tape->replay->reach(*stage);
    }
    const Vector read = saved.entry ? vector_in(tape->unpack(saved)) : saved.kept.front();
    sums.push_back(std::reduce(read.memory->numbers.begin(), read.memory->numbers.end()));
    if (!keeps_graph) saved_.pop_back();
  }
  tape->end_backward();
  return sums;
}

}  // namespace remate::toy
