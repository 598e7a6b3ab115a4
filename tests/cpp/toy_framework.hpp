// The smallest framework that a tape can record: vectors of numbers, on an allocator that counts.
#pragma once

#include <functional>

#include "tape/choice.hpp"
#include "tape/recorder.hpp"

namespace remate::toy {

struct Allocator {
  Bytes level = 0;
  Bytes peak = 0;
  int runs = 0;
  int measurements = 0;
};
Allocator& allocator();

struct Memory {
  explicit Memory(std::vector<std::int64_t> given);
  Memory(const Memory&) = delete;
  Memory& operator=(const Memory&) = delete;
  ~Memory();

  Bytes bytes() const { return 8 * std::ssize(numbers); }

  std::vector<std::int64_t> numbers;
  int tensors = 0;
  int version = 0;
};

class Vector : public tape::Tensor {
 public:
  explicit Vector(std::vector<std::int64_t> numbers)
      : Vector(std::make_shared<Memory>(std::move(numbers))) {}
  explicit Vector(std::shared_ptr<Memory> given);
  Vector(const Vector& other) : Vector(other.memory) {}
  Vector& operator=(Vector other);
  ~Vector() override { --memory->tensors; }

  Bytes storage_bytes() const override { return bytes; }
  tape::BufferPtr hold() const override;
  std::shared_ptr<const tape::Storage> follow() const override;
  tape::WatchPtr watch(bool is_weight) const override;

  std::shared_ptr<Memory> memory;
};

// It maps each element.
struct Function : tape::Operation {
  Function(const std::string& name, std::function<std::int64_t(std::int64_t)> map);

  std::function<std::int64_t(std::int64_t)> apply;
  bool is_in_place = false;
  bool writes_unseen = false;  // it also adds one to its input
  bool decides = false;
};

// One step of a model. Each node of its backward reads one saved vector.
class Step {
 public:
  Step(const std::shared_ptr<tape::Experience>& experience, const Vector& batch);

  Vector call(const Function& function, const Vector& input);
  void save(const Vector& vector);
  // As a backward that is recorded reads it.
  Vector recall(std::size_t position);
  // Returns the sum of each saved vector, from the last to the first.
  std::vector<std::int64_t> backward(Bytes budget, bool keeps_graph = false);

  std::shared_ptr<tape::Tape> tape;
  bool was_planned = false;

 private:
  struct Saved;

  void plan(Bytes budget, bool keeps_graph);

  tape::PassPtr pass_;
  tape::Recorder recorder_;
  std::vector<std::shared_ptr<Saved>> saved_;
};

}  // namespace remate::toy
